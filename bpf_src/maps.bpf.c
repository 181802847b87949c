/*
 * Reads the size and entry count of maps from kernel structs. The programs take no lock and read no
 * key or value, so they do not affect the maps' users.
 */
#include "files.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
typedef struct {
	int counter;
} atomic_t;

struct bpf_map_memory {
	__u32 pages;
};

struct bpf_map___until_5_10 {
	struct bpf_map_memory memory;
};

struct hlist_nulls_node {
	struct hlist_nulls_node *next;
};

struct hlist_nulls_head {
	struct hlist_nulls_node *first;
};

struct bucket {
	struct hlist_nulls_head head;
};

struct bpf_htab {
	struct bucket *buckets;
	atomic_t count;
	bool use_percpu_counter; /* since Linux 6.1 */
	__u32 n_buckets;
};

struct lpm_trie {
	unsigned long n_entries;
};

struct bpf_queue_stack {
	__u32 head, tail, size;
};

struct bpf_dtab {
	unsigned int items;
};

struct bpf_shtab {
	atomic_t count;
};

struct bpf_ringbuf {
	unsigned long consumer_pos, producer_pos;
};

struct bpf_ringbuf_map {
	struct bpf_ringbuf *rb;
};
#pragma clang attribute pop

enum map_constant { UNCOUNTED = -1, BUCKETS_PER_RUN = 32, MAX_CHAIN_LENGTH = 32 };

#define USER_RINGBUF 31 /* The headers of Linux 5.10 lack it. */

struct map_record {
	__u32 id;
	__u32 type;
	__u32 max_entries;
	__u32 charged_pages; /* 0 since Linux 5.11 */
	__u8 name[BPF_OBJ_NAME_LEN];
	__s64 entries; /* bytes, for a ring buffer */
};

enum map_source { OPEN_MAP, PINNED_MAP, MAP_OF_PROGRAM };

struct map_query {
	__u32 fd;
	enum map_source source;
	__u64 index;              /* the index in a program's maps, or the next bucket */
	struct map_record answer; /* `id` is 0 if there is no such map */
};

SHARED_ARRAY(queries, struct map_query);

/* Lockdown removes the helper that reads kernel memory, which leaves only direct loads. */
CONSTANT bool may_read_kernel;

/* Unused variables that emit their types into BTF. */
CONSTANT enum map_constant map_constant;
CONSTANT struct map_record blank;

extern __s64 bpf_map_sum_elem_count(const struct bpf_map *map) __ksym __weak;

#define READ_MEMBER(type, pointer, ...) BPF_CORE_READ((struct type *)(pointer), __VA_ARGS__)
#define HAS_MEMBER(type, member) bpf_core_field_exists(((struct type *)0)->member)

static __always_inline __s64 get_unread_bytes(void *map, __u32 size)
{
	struct bpf_ringbuf *ring = READ_MEMBER(bpf_ringbuf_map, map, rb);
	/* The consumer is read last, so that a busy ring never appears fuller than it was. */
	__u64 produced = BPF_CORE_READ(ring, producer_pos);
	__s64 unread = produced - BPF_CORE_READ(ring, consumer_pos);

	/* User space writes one of the two positions, and may write anything. */
	return unread < 0 ? 0 : unread <= size ? unread : UNCOUNTED;
}

/* Returns the count that a map type keeps in its own struct. */
static __always_inline __s64 read_entry_count(void *map, const struct map_record *record)
{
	__s64 queued;

	switch (record->type) {
	case BPF_MAP_TYPE_HASH:
	case BPF_MAP_TYPE_PERCPU_HASH:
	case BPF_MAP_TYPE_HASH_OF_MAPS:
		/* A preallocated table does not use `count`, nor does one with a per-CPU counter. */
		if (!(READ_MEMBER(bpf_map, map, map_flags) & BPF_F_NO_PREALLOC))
			return UNCOUNTED;
		if (HAS_MEMBER(bpf_htab, use_percpu_counter) &&
		    READ_MEMBER(bpf_htab, map, use_percpu_counter))
			return UNCOUNTED;
		return HAS_MEMBER(bpf_htab, count)
			? READ_MEMBER(bpf_htab, map, count.counter) : UNCOUNTED;
	case BPF_MAP_TYPE_LPM_TRIE:
		if (HAS_MEMBER(lpm_trie, n_entries))
			return READ_MEMBER(lpm_trie, map, n_entries);
		break;
	case BPF_MAP_TYPE_QUEUE:
	case BPF_MAP_TYPE_STACK:
		if (!HAS_MEMBER(bpf_queue_stack, head))
			break;
		queued = READ_MEMBER(bpf_queue_stack, map, head);
		queued -= READ_MEMBER(bpf_queue_stack, map, tail);
		return queued < 0 ? queued + READ_MEMBER(bpf_queue_stack, map, size) : queued;
	case BPF_MAP_TYPE_DEVMAP_HASH:
		if (HAS_MEMBER(bpf_dtab, items))
			return READ_MEMBER(bpf_dtab, map, items);
		break;
	case BPF_MAP_TYPE_SOCKHASH:
		if (HAS_MEMBER(bpf_shtab, count))
			return READ_MEMBER(bpf_shtab, map, count.counter);
		break;
	case BPF_MAP_TYPE_RINGBUF:
	case USER_RINGBUF:
		return get_unread_bytes(map, record->max_entries);
	}
	return UNCOUNTED;
}

static __always_inline int list_map(struct bpf_iter__bpf_map *context, bool has_kfunc)
{
	struct bpf_map *map = context->map;
	struct bpf_map___until_5_10 *old = (void *)map;
	struct map_record record = { .entries = UNCOUNTED };

	if (!map)
		return 0;
	record.id = map->id;
	record.type = map->map_type;
	record.max_entries = map->max_entries;
	if (bpf_core_field_exists(old->memory))
		record.charged_pages = old->memory.pages;
#pragma unroll
	for (int i = 0; i < BPF_OBJ_NAME_LEN; i++)
		record.name[i] = ((volatile char *)map->name)[i];
	/* The kfunc also returns 0 for a map that has no counter. */
	if (has_kfunc && map->elem_count) {
		record.entries = bpf_map_sum_elem_count(map);
		/* The sum is not atomic, so it can see a deletion without its insertion. */
		if (record.entries < 0)
			record.entries = 0;
	} else if (may_read_kernel) {
		record.entries = read_entry_count(BPF_CORE_READ(context, map), &record);
	}
	bpf_seq_write(context->meta->seq, &record, sizeof(record));
	return 0;
}

SEC("iter/bpf_map")
int bpfstat_maps(struct bpf_iter__bpf_map *context)
{
	return list_map(context, false);
}

/* A separate program, because older kernels refuse even an unreachable call of the kfunc. */
SEC("iter/bpf_map")
int bpfstat_sums(struct bpf_iter__bpf_map *context)
{
	return list_map(context, true);
}

static __always_inline struct bpf_map *get_queried_map(const struct map_query *query)
{
	struct file *file = get_file(query->fd);
	void *object;

	if (query->source == PINNED_MAP) {
		object = get_pinned_object(file);
		/* A link can lack a program, but it has no table of map operations. */
		return !get_pinned_program_id(object) && READ_MEMBER(bpf_map, object, ops, map_free)
			? object : NULL;
	}
	object = BPF_CORE_READ(file, private_data);
	if (query->source == MAP_OF_PROGRAM)
		bpf_probe_read_kernel(&object, sizeof(object),
				      READ_MEMBER(bpf_prog, object, aux, used_maps) + query->index);
	return object;
}

SEC("socket")
int bpfstat_map(struct __sk_buff *packet)
{
	struct map_query *query = lookup_entry(&queries, 0);
	struct map_record *record;
	struct bpf_map *map;

	if (!query)
		return 0;
	map = get_queried_map(query);
	record = &query->answer;
	record->id = BPF_CORE_READ(map, id);
	record->type = BPF_CORE_READ(map, map_type);
	record->max_entries = BPF_CORE_READ(map, max_entries);
	if (HAS_MEMBER(bpf_map___until_5_10, memory))
		record->charged_pages = READ_MEMBER(bpf_map___until_5_10, map, memory.pages);
	bpf_core_read(record->name, sizeof(record->name), &map->name);
	record->entries = read_entry_count(map, record);
	return 0;
}

/* Global, so that the verifier checks it only once. */
__noinline int bpfstat_chain_length(__u64 bucket)
{
	struct hlist_nulls_node *node = READ_MEMBER(bucket, bucket, head.first);

	for (int length = 0; length < MAX_CHAIN_LENGTH; length++) {
		if ((__u64)node & 1) /* the nulls marker at the end of a chain */
			return length;
		node = BPF_CORE_READ(node, next);
	}
	return UNCOUNTED;
}

/* Each run adds the element count of a hash map's next BUCKETS_PER_RUN buckets to `answer`. */
SEC("socket")
int bpfstat_buckets(struct __sk_buff *packet)
{
	struct map_query *query = lookup_entry(&queries, 0);
	__u64 table, buckets;
	void *map;

	if (!query || query->answer.entries == UNCOUNTED)
		return 0;
	map = get_queried_map(query);
	table = (__u64)READ_MEMBER(bpf_htab, map, buckets);
	buckets = READ_MEMBER(bpf_htab, map, n_buckets);
	for (int i = 0; i < BUCKETS_PER_RUN && query->index < buckets; i++) {
		int length = bpfstat_chain_length(
			table + query->index++ * bpf_core_type_size(struct bucket));

		if (length == UNCOUNTED) {
			query->answer.entries = UNCOUNTED;
			break;
		}
		query->answer.entries += length;
	}
	return 0;
}

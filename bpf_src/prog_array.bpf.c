/*
 * Lists the programs in program arrays. bpfstat never opens one: if the last two
 * users of an array close it in quick succession, the kernel loses a reference and never frees it.
 */
#include "kernel.h"

/* One pass reads no more slots than the verifier and the iterator's buffer allow. */
enum slot_limit { SLOTS_AT_ONCE = 1024 };

struct slot_cursor {
	__u64 first_slot;
};

struct slot_record {
	__u32 array;
	__u32 program;
};

SHARED_ARRAY(cursor, struct slot_cursor);

/* Unused variables that emit their types into BTF. */
CONSTANT enum slot_limit slot_limit;
CONSTANT struct slot_record blank;

/* Global, so that the verifier checks it only once. */
__noinline __u32 bpfstat_id_at(__u64 slot_address)
{
	struct bpf_prog *program;

	bpf_probe_read_kernel(&program, sizeof(program), (void *)slot_address);
	return program ? BPF_CORE_READ(program, aux, id) : 0;
}

SEC("iter/bpf_map")
int bpfstat_slots(struct bpf_iter__bpf_map *context)
{
	struct slot_cursor *shared = lookup_entry(&cursor, 0);
	struct bpf_map *map = context->map;
	struct bpf_array *array;
	struct slot_record callee;
	__u64 first, slots;

	if (!shared || !map || map->map_type != BPF_MAP_TYPE_PROG_ARRAY)
		return 0;
	callee.array = map->id;
	first = shared->first_slot;
	slots = map->max_entries;
	/* A global function takes only scalars, so read the pointer as a scalar. */
	array = (void *)BPF_CORE_READ(context, map);
	for (int i = 0; i < SLOTS_AT_ONCE && first + i < slots; i++) {
		callee.program = bpfstat_id_at((__u64)array->ptrs + (first + i) * sizeof(void *));
		if (callee.program)
			bpf_seq_write(context->meta->seq, &callee, sizeof(callee));
	}
	return 0;
}

/*
 * Reports the program that a pin holds. BPF_OBJ_GET would open the pinned object, and
 * prog_array.bpf.c explains why a program array must not be opened.
 */
#include "files.h"

struct pin_query {
	__u32 fd;         /* input: the pin, opened with O_PATH */
	__u32 program_id; /* output: 0 if the pin holds no program */
	__u32 map_id;     /* output: the pin's struct_ops map, or 0 */
};

SHARED_ARRAY(queries, struct pin_query);

/* Returns the id of a pinned struct_ops map, or of a pinned link's struct_ops map, or else 0. */
static __always_inline __u32 get_struct_ops_id(void *pinned)
{
	struct bpf_struct_ops_link *link = pinned;
	struct bpf_map *map = pinned;

	if (bpf_core_field_exists(link->map) &&
	    BPF_CORE_READ((struct bpf_link *)pinned, type) == BPF_LINK_TYPE_STRUCT_OPS)
		map = BPF_CORE_READ(link, map);
	/* In a link or a program, the offset of `bpf_map.ops` holds no valid pointer. */
	if (!BPF_CORE_READ(map, ops, map_free))
		return 0;
	return BPF_CORE_READ(map, map_type) == BPF_MAP_TYPE_STRUCT_OPS ? BPF_CORE_READ(map, id) : 0;
}

SEC("socket")
int bpfstat_pin(struct __sk_buff *packet)
{
	struct pin_query *query = lookup_entry(&queries, 0);
	void *pinned;

	if (!query)
		return 0;
	pinned = get_pinned_object(get_file(query->fd));
	query->program_id = get_pinned_program_id(pinned);
	query->map_id = query->program_id ? 0 : get_struct_ops_id(pinned);
	return 0;
}

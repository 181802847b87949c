/* Iterators for the program and map attributes that no system call reports. */
#include "kernel.h"

struct program_record {
	__u32 id;
	__u32 sleepable;
	__u64 references;
};

struct array_record {
	__u32 id;
	__u32 slots;
	__u32 is_struct_ops;
};

/* Unused variables that emit their types into BTF. */
CONSTANT struct program_record blank_program;
CONSTANT struct array_record blank_array;

/* Reads one byte, because the verifier refuses libbpf's load, which spans two members. */
static __always_inline bool read_sleepable_bit(struct bpf_prog *program)
{
	__u64 bit = 63 - __builtin_preserve_field_info(program->sleepable, BPF_FIELD_LSHIFT_U64);
	__u64 byte = __builtin_preserve_field_info(program->sleepable, BPF_FIELD_BYTE_OFFSET);

	return ((__u8 *)program)[byte + bit / 8] >> bit % 8 & 1;
}

/* Uses only direct loads, because lockdown removes the helpers that read kernel memory. */
SEC("iter/bpf_prog")
int bpfstat_progs(struct bpf_iter__bpf_prog *context)
{
	struct bpf_prog *program = context->prog;
	struct program_record entry;

	if (!program)
		return 0;
	entry.id = program->aux->id;
	entry.references = program->aux->refcnt.counter;
	if (bpf_core_field_exists(program->aux->sleepable))
		entry.sleepable = program->aux->sleepable;
	else
		entry.sleepable = read_sleepable_bit(program);
	bpf_seq_write(context->meta->seq, &entry, sizeof(entry));
	return 0;
}

SEC("iter/bpf_map")
int bpfstat_arrays(struct bpf_iter__bpf_map *context)
{
	struct bpf_map *map = context->map;

	if (map && (map->map_type == BPF_MAP_TYPE_PROG_ARRAY ||
		    map->map_type == BPF_MAP_TYPE_STRUCT_OPS)) {
		struct array_record array = { map->id, map->max_entries,
					      map->map_type == BPF_MAP_TYPE_STRUCT_OPS };

		bpf_seq_write(context->meta->seq, &array, sizeof(array));
	}
	return 0;
}

/* A program with 200 subprograms and more than 100,000 instructions. */
#include "work.h"

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} table SEC(".maps");

#define TEN(each, prefix)                                                          \
	each(prefix##0) each(prefix##1) each(prefix##2) each(prefix##3) each(prefix##4) \
	each(prefix##5) each(prefix##6) each(prefix##7) each(prefix##8) each(prefix##9)
#define HUNDRED(each, prefix)                                                      \
	TEN(each, prefix##0) TEN(each, prefix##1) TEN(each, prefix##2) TEN(each, prefix##3) \
	TEN(each, prefix##4) TEN(each, prefix##5) TEN(each, prefix##6) TEN(each, prefix##7) \
	TEN(each, prefix##8) TEN(each, prefix##9)

#define DEFINE(name)                                                       \
	__noinline int name(__u32 key)                                     \
	{                                                                  \
		INSTRUCTIONS(500);                                         \
		return bpf_map_update_elem(&table, &key, &key, BPF_ANY);   \
	}
#define CALL(name) name(0);

HUNDRED(DEFINE, part_0)
HUNDRED(DEFINE, part_1)

SEC("xdp")
int xdp_large(void *context)
{
	HUNDRED(CALL, part_0)
	HUNDRED(CALL, part_1)
	return XDP_PASS;
}

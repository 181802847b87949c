/* Programs whose time is split between lines and maps in known ratios. */
#include "work.h"

/*
 * This loop stays on one source line, and its time is in proportion to `count`. Ten dependent
 * multiplications hide the cost of the branch, which varies with the address of the JIT's code.
 */
#define SPIN(count)                                           \
	asm volatile("r1 = %0\nr2 = 3\n"                      \
		     ".rept 10\nr2 *= r2\n.endr\n"            \
		     "r1 += -1\nif r1 != 0 goto -12"          \
		     :: "i"(count / 5) : "r1", "r2")

#define HASH(name)                               \
	struct {                                 \
		__uint(type, BPF_MAP_TYPE_HASH); \
		__uint(max_entries, 16);         \
		__type(key, __u32);              \
		__type(value, __u64);            \
	} name SEC(".maps")

HASH(a_busy_map_with_a_long_name);
HASH(quiet);
ARRAY_OF_PROGRAMS(stages);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 4096);
} ring SEC(".maps");

#define PUT(map) bpf_map_update_elem(&map, &key, &value, BPF_ANY)
#define PUT_TWO(first, second) PUT(first), PUT(second)
#define BUSY a_busy_map_with_a_long_name

static __noinline int inner(void)
{
	SPIN(6000); /* sixty; </script><!-- <img src=x onerror="document.title='injected'"> */
	return 0;
}

static __always_inline int three_lines(void)
{
	SPIN(1000); /* ten */
	SPIN(3000); /* thirty */
	return inner();
}

/* The calls of a macro share a line record, so only their order tells their maps apart. */
static __always_inline int two_maps(void)
{
	__u32 key = 0;
	__u64 value = 0;

#pragma nounroll
	for (int round = 0; round < 200; round++) {
		PUT_TWO(BUSY, BUSY);
		PUT_TWO(quiet, BUSY);
		PUT(BUSY);
	}
	return 0;
}

#define BOTH_KINDS(name, work)                              \
	SEC("xdp") int xdp_##name(void *context)            \
	{                                                   \
		return work();                              \
	}                                                   \
	SEC("tracepoint") int traced_##name(void *context)  \
	{                                                   \
		return work();                              \
	}

BOTH_KINDS(lines, three_lines)
BOTH_KINDS(maps, two_maps)

SEC("tracepoint")
int traced_entry(void *context)
{
	bpf_tail_call(context, &stages, 0);
	return 0;
}

/* xdp_lines after an edit that moved its lines and doubled one. */
SEC("xdp")
int xdp_edited(void *context)
{
	SPIN(1000); /* ten */
	SPIN(6000); /* doubled */
	return inner();
}

SEC("xdp")
int xdp_either_map(struct xdp_md *context)
{
	void *map = context->rx_queue_index ? (void *)&quiet : (void *)&BUSY;
	__u32 key = 0;
	__u64 value = 0;

	asm volatile("" : "+r"(map));
#pragma nounroll
	for (int round = 0; round < 200; round++)
		PUT(*map);
	return 0;
}

SEC("xdp")
int xdp_ring(void *context)
{
#pragma nounroll
	for (int round = 0; round < 200; round++) {
		void *record = bpf_ringbuf_reserve(&ring, 8, 0);

		bpf_get_prandom_u32();
		if (record)
			bpf_ringbuf_discard(record, BPF_RB_NO_WAKEUP);
	}
	return 0;
}

/* Programs with known costs, driven by BPF_PROG_TEST_RUN. */
#include "work.h"

#define PROGRAM(name, instructions)              \
	SEC("tc")                                \
	int name(struct __sk_buff *packet)       \
	{                                        \
		INSTRUCTIONS(instructions);      \
		return 0;                        \
	}

PROGRAM(work_0, 0)
PROGRAM(work_1000, 1000)
PROGRAM(work_1600, 1600)
PROGRAM(work_20000, 20000)
PROGRAM(a_name_that_is_too_long_for_the_kernel, 0)

/* work_0 without its one instruction: the baseline for net times. */
SEC("tc")
int tiny(struct __sk_buff *packet)
{
	return 0;
}

SEC("tc")
int arithmetic(struct __sk_buff *packet)
{
	__u64 value = packet->len;

	for (int round = 0; round < 250; round++)
		value = value * 31 ^ value >> 7;
	return value & 1;
}

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 64);
	__type(key, __u32);
	__type(value, __u64);
} table SEC(".maps");

SEC("tc")
int map_heavy(struct __sk_buff *packet)
{
	for (__u32 update = 0; update < 20; update++) {
		__u32 key = update;
		__u64 value = update;

		bpf_map_update_elem(&table, &key, &value, BPF_ANY);
	}
	return 0;
}

/* Most of its time goes to short helpers that call no other function. */
SEC("tc")
int leaf_helpers(struct __sk_buff *packet)
{
#pragma unroll
	for (int round = 0; round < 200; round++) {
		bpf_get_prandom_u32();
		bpf_get_numa_node_id();
	}
	return 0;
}

__u64 turn;

/* Every second run is expensive. */
SEC("tc")
int alternating(struct __sk_buff *packet)
{
	INSTRUCTIONS(1000);
	if (turn++ & 1)
		INSTRUCTIONS(11000);
	return 0;
}

static __noinline int subprogram(struct __sk_buff *packet)
{
	INSTRUCTIONS(20000);
	return packet->mark;
}

SEC("tc")
int calls_a_subprogram(struct __sk_buff *packet)
{
	return subprogram(packet) + 1;
}

__noinline int replaceable(struct __sk_buff *packet)
{
	return packet->mark;
}

SEC("tc")
int calls_a_global(struct __sk_buff *packet)
{
	return replaceable(packet) + 1;
}

/* Sends a clone of each packet through the device again, which causes a nested run. */
SEC("tc")
int nests(struct __sk_buff *packet)
{
	if (packet->mark == 1) {
		packet->mark = 2;
		bpf_clone_redirect(packet, packet->ifindex, 0);
	}
	return 0;
}

/* On a local socket it runs in the sender's context, where it can be preempted. */
SEC("socket")
int slow_filter(struct __sk_buff *packet)
{
	INSTRUCTIONS(30000);
	return 0;
}

SEC("xdp")
int xdp_pass(struct xdp_md *packet)
{
	return XDP_PASS;
}

SEC("xdp")
int xdp_guard(struct xdp_md *packet)
{
	return XDP_PASS;
}

SEC("cgroup_skb/egress")
int cgroup_egress(struct __sk_buff *packet)
{
	return 1;
}

SEC("tc")
int no_parameters(void)
{
	return 0;
}

SEC("syscall")
int sleepable(void *context)
{
	return 0;
}

/* The verifier rejects this program. */
SEC("tc")
int reads_null(struct __sk_buff *packet)
{
	__u32 key = 0;

	return *(volatile __u64 *)bpf_map_lookup_elem(&table, &key);
}

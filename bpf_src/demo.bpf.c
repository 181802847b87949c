/* Sample programs for `bpfstat demo`. They are never attached, and run on a synthetic packet. */
#include "bpfstat.h"

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 4096);
	__type(key, __u32);
	__type(value, __u64);
} flows SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} stages SEC(".maps");

static __always_inline int compute_hash(__u64 value, int rounds)
{
	for (int round = 0; round < rounds; round++)
		value = value * 31 ^ value >> 7;
	return value & 1;
}

/* Arithmetic with a constant run time. */
SEC("tc")
int demo_checksum(struct __sk_buff *packet)
{
	return compute_hash(packet->len, 400);
}

/* One run in eight is slow, which gives its histogram a second peak. */
SEC("tc")
int demo_connection_tracker(struct __sk_buff *packet)
{
	__u32 flow = bpf_get_prandom_u32();
	__u64 seen = 1;

	for (int update = 0; update < (flow % 8 ? 1 : 32); update++) {
		__u32 key = flow + update;

		bpf_map_update_elem(&flows, &key, &seen, BPF_ANY);
	}
	return 0;
}

/* A tail-call chain of two programs, of which the second does most of the work. */
SEC("tc")
int demo_router(struct __sk_buff *packet)
{
	packet->cb[0] = compute_hash(packet->len, 300);
	bpf_tail_call(packet, &stages, 0);
	return 0;
}

SEC("tc")
int demo_policy(struct __sk_buff *packet)
{
	return compute_hash(packet->len, 900);
}

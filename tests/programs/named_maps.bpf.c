/* Maps whose names the kernel truncates. Two programs share one of them. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#define TABLE(name, key_type)                    \
	struct {                                 \
		__uint(type, BPF_MAP_TYPE_HASH); \
		__uint(max_entries, 100);        \
		__type(key, key_type);           \
		__type(value, __u32);            \
	} name SEC(".maps")

TABLE(connections_by_address, __u32);
TABLE(connections_by_cookie, __u64);
TABLE(indistinguishable_one, __u32);
TABLE(indistinguishable_two, __u32);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 65536);
} events_for_the_agent SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1000);
	__uint(key_size, 4);
	__uint(value_size, 4);
} stages_of_the_firewall SEC(".maps");

/* Each run writes 1,024 bytes, including the record's header. */
SEC("socket")
int emit(struct __sk_buff *packet)
{
	void *record = bpf_ringbuf_reserve(&events_for_the_agent, 1016, 0);
	__u64 key = 0;

	if (record)
		bpf_ringbuf_submit(record, 0);
	return !bpf_map_lookup_elem(&connections_by_address, &key);
}

SEC("socket")
int look_up(struct __sk_buff *packet)
{
	__u64 key = 0;

	bpf_map_delete_elem(&connections_by_address, &key);
	bpf_map_delete_elem(&connections_by_cookie, &key);
	bpf_map_delete_elem(&indistinguishable_one, &key);
	bpf_map_delete_elem(&indistinguishable_two, &key);
	bpf_tail_call(packet, &stages_of_the_firewall, 0);
	return 0;
}

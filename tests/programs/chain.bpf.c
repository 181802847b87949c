/* A tail-call chain of two programs, whose work is split 1:3. */
#include "work.h"

ARRAY_OF_PROGRAMS(stages);

SEC("tc")
int chain_entry(struct __sk_buff *packet)
{
	INSTRUCTIONS(2000);
	bpf_tail_call(packet, &stages, 1500);
	return 0;
}

SEC("tc")
int chain_callee(struct __sk_buff *packet)
{
	INSTRUCTIONS(6000);
	return 0;
}

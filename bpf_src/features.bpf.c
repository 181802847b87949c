/* Feature tests for the verifier. They are loaded, but never attached or run. */
#include "bpfstat.h"

SEC("socket")
int bpfstat_target(struct __sk_buff *packet)
{
	return 0;
}

/* A socket filter may return 1, but an fentry program may not. */
SEC("fentry")
int bpfstat_return1(void *context)
{
	return 1;
}

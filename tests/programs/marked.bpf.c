/* An object like bpfstat's probe, with the marker, a map and a global function. */
#include "bpfstat.h"

SHARED_ARRAY(counts, __u64);

CONSTANT __u32 step = 1;

__noinline int bpfstat_count(__u32 index)
{
	__u64 *count = lookup_entry(&counts, index);

	if (count)
		*count += step;
	return 0;
}

SEC("fentry")
int bpfstat_enter(void *context)
{
	bpfstat_count(0);
	return 0;
}

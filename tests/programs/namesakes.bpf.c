/* A user's programs may have the same names as bpfstat's own. */
#include "work.h"

#define NAMESAKE(name)                     \
	SEC("tc")                          \
	int name(struct __sk_buff *packet) \
	{                                  \
		return 0;                  \
	}

NAMESAKE(bpfstat_enter)
NAMESAKE(bpfstat_time)
NAMESAKE(bpfstat_empty)

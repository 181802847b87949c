/* Minimal programs, so that nearly all of the cost is hook overhead. */
#include "work.h"

#define PROGRAM(section, name, verdict) \
	SEC(section)                    \
	int name(void *context)         \
	{                               \
		return verdict;         \
	}

PROGRAM("tracepoint", at_tracepoint, 0)
PROGRAM("raw_tp", at_raw_tracepoint, 0)
PROGRAM("kprobe", at_kprobe, 0)
PROGRAM("fexit/__task_pid_nr_ns", at_fexit, 0)
PROGRAM("lsm/file_mprotect", at_lsm, 0)
PROGRAM("lsm/sb_pivotroot", at_idle_lsm, 0)
PROGRAM("perf_event", at_sample, 0)
PROGRAM("cgroup_skb/egress", at_cgroup, 1)
PROGRAM("tc", at_tc, 0)
PROGRAM("xdp", at_xdp, XDP_PASS)

/* Tail-call chains whose entry does no work, and whose two callees split the work 1:3. */
#include "work.h"

ARRAY_OF_PROGRAMS(stages);

/* The loader sets the number that getppid() has on this architecture. */
const volatile __u64 getppid_number;

#define CHAIN(kind, section, condition)                     \
	SEC(section)                                        \
	int kind##_entry(__u64 *context)                    \
	{                                                   \
		if (condition)                              \
			bpf_tail_call(context, &stages, 0); \
		return 0;                                   \
	}                                                   \
	SEC(section)                                        \
	int kind##_light(__u64 *context)                    \
	{                                                   \
		INSTRUCTIONS(2000);                         \
		bpf_tail_call(context, &stages, 1);         \
		return 0;                                   \
	}                                                   \
	SEC(section)                                        \
	int kind##_heavy(__u64 *context)                    \
	{                                                   \
		INSTRUCTIONS(6000);                         \
		return 0;                                   \
	}

CHAIN(tracepoint, "tracepoint", 1)
CHAIN(kprobe, "kprobe", 1)
CHAIN(raw_tp, "raw_tp/sys_enter", context[1] == getppid_number)
CHAIN(tp_btf, "tp_btf/sys_enter", context[1] == getppid_number)
/* The scheduler calls this program with interrupts disabled. */
CHAIN(sched_switch, "tp_btf/sched_switch", 1)

/* Tracing programs with known costs. */
#include "work.h"

#define TRACER(section, name)        \
	SEC(section)                 \
	int name(void *context)      \
	{                            \
		INSTRUCTIONS(20000); \
		return 0;            \
	}

TRACER("kprobe", on_kprobe)
TRACER("tracepoint", on_tracepoint)
TRACER("raw_tp", on_raw_tracepoint)
TRACER("tp_btf/sched_switch", on_sched_switch)
TRACER("fentry/__task_pid_nr_ns", on_fentry)
TRACER("lsm/file_mprotect", on_lsm)
TRACER("perf_event", on_sample)

SEC("raw_tp")
int tiny_tracer(void *context)
{
	return 0;
}

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} scratch SEC(".maps");

/* Calls the function that it traces. */
SEC("fentry/htab_map_update_elem")
int recurses(void *context)
{
	__u32 zero = 0;

	bpf_map_update_elem(&scratch, &zero, &zero, BPF_ANY);
	return 0;
}

SEC("freplace")
int extension(struct __sk_buff *packet)
{
	INSTRUCTIONS(20000);
	return 0;
}

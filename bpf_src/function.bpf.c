/* Times the calls of one kernel or user function. */
#include "bpfstat.h"
#include "filter.h"
#include "histogram.h"

CONSTANT bool reentrant;
CONSTANT bool arm64;
/* Calls outside the scope are not counted at all. Those that fail the filter count as dropped. */
CONSTANT struct filter scope;
CONSTANT struct filter filter;
CONSTANT __u32 set_bits;

SHARED_ARRAY(accumulators, struct accumulator);

/*
 * A call may sleep, migrate and recurse, so its start time is keyed by task and stack address.
 * Unlike a hash map this needs no lock, and stale entries of exited threads are overwritten.
 */
SHARED_ARRAY(calls, struct call_set);

#define GOLDEN_RATIO 0x9e3779b97f4a7c15ULL
#define WAYS (sizeof(struct call_set) / sizeof(struct call))
/* The index of the stack pointer in each architecture's pt_regs. */
#define X86_SP 19
#define ARM64_SP 31

/* Idle tasks share the id 0 but not a stack address; forked processes share only the address. */
static __always_inline __u64 make_call_key(__u64 stack_address)
{
	__u32 low;

	/* The verifier allows no arithmetic on a pointer, but does on its low 32 bits. */
	asm("%0 = %1" : "=w"(low) : "w"((__u32)stack_address));
	return (bpf_get_current_pid_tgid() << 32 | low) * GOLDEN_RATIO;
}

static __always_inline struct call *find_call(struct call_set *set, __u64 key, __u64 *start_ns)
{
#pragma unroll
	for (int way = 0; way < WAYS; way++) {
		*start_ns = *(volatile __u64 *)&set->ways[way].start_ns;
		if ((*start_ns ^ set->ways[way].start_xor_key) == key)
			return &set->ways[way];
	}
	return NULL;
}

/* A free way has the start time 0, so it is the first to be reused. */
static __always_inline struct call *find_oldest_call(struct call_set *set)
{
	struct call *call = &set->ways[0];

#pragma unroll
	for (int way = 1; way < WAYS; way++)
		if (set->ways[way].start_ns < call->start_ns)
			call = &set->ways[way];
	return call;
}

static __always_inline int on_call(__u64 stack_address)
{
	__u64 key = make_call_key(stack_address), start_ns;
	struct call_set *set = lookup_entry(&calls, key >> (64 - set_bits));
	struct accumulator *total = lookup_entry(&accumulators, bpf_get_smp_processor_id());
	struct call *call;

	if (!set || !total)
		return 0;
	/* Clear a stale entry with this key, left by a call whose return was missed. */
	if ((call = find_call(set, key, &start_ns)))
		*call = (struct call){};
	if (!evaluate_filter(&scope))
		return 0;
	if (!evaluate_filter(&filter)) {
		add(total->sums.dropped, 1);
		return 0;
	}
	add(total->sums.taken, 1);
	call = find_oldest_call(set);
	start_ns = bpf_ktime_get_ns();
	*call = (struct call){ start_ns, start_ns ^ key };
	return 0;
}

static __always_inline int on_return(__u64 stack_address)
{
	__u64 now = bpf_ktime_get_ns(), key = make_call_key(stack_address), start_ns;
	struct call_set *set = lookup_entry(&calls, key >> (64 - set_bits));
	struct accumulator *total = lookup_entry(&accumulators, bpf_get_smp_processor_id());
	struct call *call;

	if (!set || !total || !(call = find_call(set, key, &start_ns)))
		return 0;
	*call = (struct call){};
	/* This clock may step back by a few nanoseconds while the kernel adjusts it. */
	now = now > start_ns ? now : start_ns;
	add_duration(total, now - start_ns, reentrant);
	return 0;
}

static __always_inline __u64 get_stack_pointer(__u64 *registers)
{
	__u64 x86 = ((volatile __u64 *)registers)[X86_SP];

	return arm64 ? ((volatile __u64 *)registers)[ARM64_SP] : x86;
}

SEC("fentry")
int bpfstat_call(void *context)
{
	return on_call((__u64)context);
}

SEC("fexit")
int bpfstat_return(void *context)
{
	return on_return((__u64)context);
}

/* These two programs handle both kprobes and uprobes. */
SEC("kprobe")
int bpfstat_pcall(__u64 *registers)
{
	return on_call(get_stack_pointer(registers));
}

SEC("kprobe")
int bpfstat_preturn(__u64 *registers)
{
	/* On x86 the return has popped its address by now. */
	return on_return(get_stack_pointer(registers) - (arm64 ? 0 : 8));
}

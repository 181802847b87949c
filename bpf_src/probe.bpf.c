/* An fentry and fexit pair around one BPF program, which accumulates its runs' counters per CPU. */
#include "bpfstat.h"
#include "filter.h"
#include "histogram.h"

struct options {
	/* Before Linux 5.12 an interrupt can enter one of these programs while it is running. */
	bool reentrant;
	/* Before Linux 5.11 the current task has no type, and must be read through a helper. */
	bool typed_task;
	/* The offsets of nvcsw and nivcsw. A relocation would parse the kernel's BTF again. */
	__u32 switch_offsets[2];
	__u32 cpu_slots;
	__u32 counters_in_use;
	__u32 filters_in_use;
	struct counter counters[MAX_COUNTERS];
	struct filter filters[MAX_FILTERS];
};

/* A probe with filters has a copy of its own, so the verifier walks only the filters in use. */
CONSTANT struct options probe_options;

/* Each CPU has one accumulator for all runs. Those of each filter follow, again by CPU. */
SHARED_ARRAY(accumulators, struct accumulator);

struct {
	__uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
	__type(key, __u32);
	__type(value, __u32);
} perf_events SEC(".maps");

/* The loop is unrolled, so that the verifier removes the tests of each counter's timing. */
#define for_each_counter(i)                                      \
	_Pragma("unroll") for (int i = 0; i < MAX_COUNTERS; i++) \
		if (i >= options->counters_in_use)               \
			break;                                   \
		else

/*
 * The verifier removes the test of a constant, but not the load of its address, which takes up to
 * four instructions on arm64. The barrier makes the compiler load the address only once.
 */
static __always_inline const struct options *load_options(void)
{
	const struct options *options = (const struct options *)&probe_options;

	barrier_var(options);
	return options;
}

static __always_inline struct accumulator *get_filter_accumulator(const struct options *options,
								  __u64 i, __u32 cpu)
{
	return lookup_entry(&accumulators, (i + 1) * options->cpu_slots + cpu);
}

static __always_inline __u64 read_task_switches(const struct options *options)
{
	const __u32 *offsets = options->switch_offsets;
	__u64 voluntary, involuntary;
	void *task;

	if (options->typed_task) {
		task = bpf_get_current_task_btf();
		return *(__u64 *)(task + offsets[0]) + *(__u64 *)(task + offsets[1]);
	}
	task = (void *)bpf_get_current_task();
	bpf_probe_read_kernel(&voluntary, sizeof(voluntary), task + offsets[0]);
	bpf_probe_read_kernel(&involuntary, sizeof(involuntary), task + offsets[1]);
	return voluntary + involuntary;
}

/* Sampling is random, because taking every n-th run would alias with periodic traffic. */
static __always_inline bool should_sample(struct accumulator *total)
{
	total->random_state = total->random_state * 6364136223846793005ULL + 1;
	return total->random_state >> 32 <= total->threshold;
}

/*
 * A failed read gives the same value at entry and exit, and so adds nothing. The daemon knows
 * which events were open on which CPU, and does not report that as a count of 0.
 */
static __always_inline void read_counter(const struct counter *counter, __u32 cpu,
					 struct reading *target)
{
	__u32 slot = counter->first_slot + cpu;

	if (counter->timing == BY_TIMES)
		bpf_perf_event_read_value(&perf_events, slot, (void *)target, sizeof(*target));
	else
		target->count = bpf_perf_event_read(&perf_events, slot);
}

/* Adds counter `i`'s delta for the last run, stored in `total`, to the accumulator `target`. */
static __always_inline void add_count(const struct options *options, struct accumulator *target,
				      struct accumulator *total, __u64 i)
{
	struct reading *run = &total->counters[i].last_run, *sum = &target->counters[i].sum;
	bool reentrant = options->reentrant;

	add(sum->count, run->count);
	if (options->counters[i].timing == BY_TIMES) {
		add(sum->enabled, run->enabled);
		add(sum->running, run->running);
	} else if (options->counters[i].timing == BY_PROGRESS) {
		add(sum->running, -run->count >> 63);
	}
}

/* These two are not inlined, since their loops would cause register spills in every run. */

static __noinline void match_filters(__u32 cpu)
{
	const struct options *options = load_options();
	bool reentrant = options->reentrant;

	for_each(i, options->filters_in_use, MAX_FILTERS) {
		struct accumulator *matched = get_filter_accumulator(options, i, cpu);

		if (!matched)
			return;
		matched->armed = evaluate_filter(&options->filters[i]);
		if (matched->armed)
			add(matched->sums.taken, 1);
		else
			add(matched->sums.dropped, 1);
	}
}

static __noinline void add_to_filters(struct accumulator *total, __u32 cpu, __u64 ns)
{
	const struct options *options = load_options();

	for_each(filter, options->filters_in_use, MAX_FILTERS) {
		struct accumulator *matched = get_filter_accumulator(options, filter, cpu);

		if (!matched || !matched->armed)
			continue;
		for_each(i, options->counters_in_use, MAX_COUNTERS)
			add_count(options, matched, total, i);
		add_duration(matched, ns, options->reentrant);
	}
}

static __always_inline void begin_run(struct accumulator *total, __u32 cpu, void *context)
{
	const struct options *options = load_options();
	bool reentrant = options->reentrant;

	if (!should_sample(total)) {
		add(total->sums.skipped, 1);
		return;
	}
	add(total->sums.taken, 1);
	/* The run is armed first, so that a run which interrupts the readings also disarms it. */
	total->armed = (__u64)context;
	total->switches_at_entry = read_task_switches(options);
	for_each_counter(i)
		read_counter(&options->counters[i], cpu, &total->counters[i].at_entry);
	/* The clock is innermost, since reading a counter can take microseconds in a guest. */
	total->ns_at_entry = bpf_ktime_get_ns();
}

static __always_inline void end_run(struct accumulator *total, __u32 cpu, void *context)
{
	__s64 ns = bpf_ktime_get_ns() - total->ns_at_entry, signs = ns, switches;
	const struct options *options = load_options();

	for_each_counter(i) {
		struct reading *run = &total->counters[i].last_run;
		struct reading *at_entry = &total->counters[i].at_entry;

		read_counter(&options->counters[i], cpu, run);
		signs |= run->count -= at_entry->count;
		if (options->counters[i].timing == BY_TIMES) {
			run->enabled -= at_entry->enabled;
			run->running -= at_entry->running;
		}
	}
	switches = read_task_switches(options) - total->switches_at_entry;

	/* A run that interrupted the lines above has overwritten the readings, and disarmed this one. */
	barrier();
	if (total->armed != (__u64)context)
		return;
	total->armed = 0;

	if (switches) {
		add_atomically(total->sums.preempted, 1);
		if (switches > 0)
			add_atomically(total->sums.switches, switches);
	} else if (signs < 0) {
		add_atomically(total->sums.unreadable, 1);
	} else {
		for_each_counter(i)
			add_count(options, total, total, i);
		add_duration(total, ns, options->reentrant);
		if (total->is_filtered)
			add_to_filters(total, cpu, ns);
	}
}

/*
 * The context's address identifies a run: it is the same at entry and exit, and differs between
 * runs in flight. It is never dereferenced, since its type cannot be trusted.
 */
SEC("fentry")
int bpfstat_enter(void *context)
{
	__u32 cpu = bpf_get_smp_processor_id();
	struct accumulator *total = bpf_map_lookup_elem(&accumulators, &cpu);

	if (!total)
		return 0;
	if (total->armed) {
		if (total->armed == (__u64)context)
			add_atomically(total->sums.unpaired, 1);
		else
			add_atomically(total->sums.nested, 1);
		total->armed = 0;
	}
	if (total->is_filtered)
		match_filters(cpu);
	begin_run(total, cpu, context);
	return 0;
}

SEC("fexit")
int bpfstat_leave(void *context)
{
	__u32 cpu = bpf_get_smp_processor_id();
	struct accumulator *total = bpf_map_lookup_elem(&accumulators, &cpu);

	if (total && total->armed == (__u64)context)
		end_run(total, cpu, context);
	return 0;
}

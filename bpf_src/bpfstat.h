/* The records and constants that the programs share with the daemon, which reads them from BTF. */
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>
#include <bpf/bpf_helpers.h>
#include "marker.h"

/* The helpers that read counters and stacks are only available to GPL-compatible programs. */
char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* The daemon sets these before loading, so the verifier removes the branches that they disable. */
#define CONSTANT const volatile

/* The daemon creates the array with the required length, and maps its memory. */
#define SHARED_ARRAY(name, record)                \
	struct {                                  \
		__uint(type, BPF_MAP_TYPE_ARRAY); \
		__type(key, __u32);               \
		__type(value, record);            \
	} name SEC(".maps")

static __always_inline void *lookup_entry(void *array, __u32 index)
{
	return bpf_map_lookup_elem(array, &index);
}

/* Newer compilers emit the instruction that Linux 5.10 supports only for a relaxed addition. */
#define add_atomically(field, amount) __atomic_fetch_add(&(field), amount, __ATOMIC_RELAXED)

/* The addition is atomic only if `reentrant` is set, when the program can interrupt itself. */
#define add(field, amount)                             \
	do {                                           \
		if (reentrant)                         \
			add_atomically(field, amount); \
		else                                   \
			(field) += (amount);           \
	} while (0)

/* The loop is not unrolled, since the time to load a program grows even with its dead code. */
#define for_each(i, count, limit) \
	_Pragma("nounroll") for (__u64 i = 0; i < (limit) && i < (count); i++)

#define MAX_COUNTERS 24
#define MAX_COMPARISONS 16
#define MAX_FILTERS 16 /* of one probe, for all measurements together */
#define BUCKETS 64

/* Filters */

enum term { CPU, PID, TID, UID, GID, COMM, CGROUP };

/* An operator is encoded as the bit mask of the outcomes that it accepts. */
enum outcome { LESS = 1, EQUAL = 2, GREATER = 4, BIT_IN_COMMON = 8 };

struct comparison {
	__u64 value[2]; /* only comm needs the second word; cgroup has an index in `cgroups` */
	enum term term;
	enum outcome accepted;
	__u64 ends_clause;
};

/* A conjunction of clauses, each of which is a disjunction of comparisons. */
struct filter {
	__u64 length;
	struct comparison comparisons[MAX_COMPARISONS];
};

/* Histograms */

/*
 * Bucket k counts values in (bound k-1, bound k], like Prometheus's `le`. Bound k is first << k, or
 * first + k * step if `step` is nonzero. All values are nanoseconds.
 */
struct scale {
	__u64 first;
	__u64 step;
};

/* Probes */

/* How a probe detects whether a counter was scheduled on the PMU during a run. */
enum timing {
	UNTIMED,     /* never multiplexed, or timed by another counter of its group */
	BY_TIMES,    /* from its enabled and running times, which take longer to read */
	BY_PROGRESS, /* it increments in every run, so a zero delta means unscheduled */
};

struct counter {
	__u32 first_slot; /* CPU 0's index in the array of perf events */
	enum timing timing;
};

struct sums {
	/* Each run increments one of these two. */
	__u64 taken;
	__u64 skipped; /* not measured, to stay within the budget */
	/* Each taken run increments one of these five. */
	__u64 measured;
	__u64 nested;     /* another run started on the CPU before this one ended */
	__u64 preempted;  /* the CPU ran another task in between */
	__u64 unpaired;   /* its exit was never seen */
	__u64 unreadable; /* a counter was replaced in between */
	__u64 ns;
	__u64 switches;
	__u64 dropped; /* by the filter */
};

struct reading {
	__u64 count;
	__u64 enabled;
	__u64 running;
};

/* One CPU's counts for one probe or filter. The daemon truncates it after the last counter in use. */
struct accumulator {
	/* The daemon sets these. */
	__u32 threshold; /* a run is measured if a random 32-bit number is at most this */
	__u16 own_ns;    /* the probe's overhead, which is subtracted from each duration */
	/* With a constant the verifier would drop the filters' functions, which the cloner expects. */
	bool is_filtered;

	__u64 armed; /* the context address of the run in flight, or 0 */
	__u64 random_state;
	struct sums sums;
	__u64 ns_at_entry;
	__u64 switches_at_entry;
	struct scale scale;
	__u32 buckets[BUCKETS];
	struct {
		struct reading at_entry;
		struct reading last_run;
		struct reading sum;
	} counters[MAX_COUNTERS];
};

/* Functions */

/* A call in flight. The second word is XORed with the key, so a torn record matches no key. */
struct call {
	__u64 start_ns;
	__u64 start_xor_key;
};

struct call_set {
	struct call ways[4];
};

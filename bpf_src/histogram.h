/* Adds a duration to an accumulator's sum and histogram. */
#pragma once

#include "bpfstat.h"

static const __u8 byte_lengths[256] = {
	0, 1, 2, 2, [4 ... 7] = 3, [8 ... 15] = 4, [16 ... 31] = 5,
	[32 ... 63] = 6, [64 ... 127] = 7, [128 ... 255] = 8,
};

static __always_inline __u64 get_bit_length(__u64 value)
{
	__u64 bits = 0;

#pragma nounroll
	for (; value > 255; bits += 8) {
		value >>= 8;
		barrier_var(value); /* or the compiler tests a copy, so `value` has no bound */
	}
	return bits + byte_lengths[value];
}

static __always_inline __u64 get_bucket_index(__s64 ns, const struct scale *scale)
{
	__u64 first = scale->first, step = scale->step, bucket;

	if (ns <= (__s64)first)
		return 0;
	if (step)
		bucket = (ns - first - 1) / step + 1;
	else
		bucket = get_bit_length(first == 1 ? ns - 1 : (ns - 1) / first);
	barrier_var(bucket);
	return bucket < BUCKETS ? bucket : BUCKETS - 1;
}

static __always_inline void add_duration(struct accumulator *target, __u64 ns, bool reentrant)
{
	__u64 bucket;

	add(target->sums.ns, ns);
	add(target->sums.measured, 1);
	bucket = get_bucket_index(ns - target->own_ns, &target->scale);
	add(target->buckets[bucket], 1);
}

/* Evaluates a filter for the current CPU and task. */
#pragma once

#include "bpfstat.h"

/* The daemon updates each slot to the cgroup that currently has the filter's path. */
struct {
	__uint(type, BPF_MAP_TYPE_CGROUP_ARRAY);
	__type(key, __u32);
	__type(value, __u32);
} cgroups SEC(".maps");

static __always_inline bool evaluate_comparison(const volatile struct comparison *comparison)
{
	__u64 value = comparison->value[0];
	__u64 actual[2] = {};
	enum outcome outcome;

	switch (comparison->term) {
	case CPU:
		actual[0] = bpf_get_smp_processor_id();
		break;
	case PID:
		actual[0] = bpf_get_current_pid_tgid() >> 32;
		break;
	case TID:
		actual[0] = (__u32)bpf_get_current_pid_tgid();
		break;
	case UID:
		actual[0] = (__u32)bpf_get_current_uid_gid();
		break;
	case GID:
		actual[0] = bpf_get_current_uid_gid() >> 32;
		break;
	case COMM:
		bpf_get_current_comm(actual, sizeof(actual));
		break;
	case CGROUP:
		actual[0] = bpf_current_task_under_cgroup(&cgroups, value) == 1 ? value : ~value;
		break;
	}
	if (actual[0] == value && actual[1] == comparison->value[1])
		outcome = EQUAL;
	else
		outcome = actual[0] < value ? LESS : GREATER;
	if (actual[0] & value)
		outcome |= BIT_IN_COMMON;
	return outcome & comparison->accepted;
}

static __always_inline bool evaluate_filter(const volatile struct filter *filter)
{
	bool clause_matches = false;

	for_each(i, filter->length, MAX_COMPARISONS) {
		const volatile struct comparison *comparison = &filter->comparisons[i];

		clause_matches = clause_matches || evaluate_comparison(comparison);
		if (comparison->ends_clause) {
			if (!clause_matches)
				return false;
			clause_matches = false;
		}
	}
	return true;
}

/* Macros that generate work of a known size. */
#pragma once

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* Compiles to exactly `count` machine instructions, each depending on the one before. */
#define INSTRUCTIONS(count) asm volatile("r1 = 1\n.rept " #count "\nr1 += r1\n.endr" ::: "r1")

#define ARRAY_OF_PROGRAMS(name)                        \
	struct {                                       \
		__uint(type, BPF_MAP_TYPE_PROG_ARRAY); \
		__uint(max_entries, 2000);                \
		__type(key, __u32);                    \
		__type(value, __u32);                  \
	} name SEC(".maps")

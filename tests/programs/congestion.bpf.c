/* The smallest TCP congestion control that the kernel accepts. */
#include "work.h"

struct tcp_congestion_ops {
	int (*ssthresh)(void *), (*cong_avoid)(void *), (*undo_cwnd)(void *);
	char name[16];
};

SEC("struct_ops/threshold")
int threshold(void *context)
{
	return 2;
}

SEC("struct_ops/avoid")
int avoid(void *context)
{
	return 0;
}

SEC("struct_ops/undo")
int undo(void *context)
{
	return 2;
}

SEC(".struct_ops")
struct tcp_congestion_ops steady = { threshold, avoid, undo, "steady" };

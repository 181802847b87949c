/* An empty program, for calibrating the overhead of measurement. */
#include "bpfstat.h"

SEC("socket")
int bpfstat_empty(struct __sk_buff *packet)
{
	return 0;
}

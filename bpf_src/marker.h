/* Marks an object as bpfstat's own, which a program's name alone cannot prove. */
#pragma once

/* Nothing calls this function, so it reaches the kernel only as a name in the object's BTF. */
static __attribute__((used)) int bpfstat_marker(void)
{
	return 0;
}

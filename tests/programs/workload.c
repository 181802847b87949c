/*
 * Repeats an operation, and prints the operation count and the elapsed nanoseconds.
 * Usage: workload JOB MILLISECONDS [seccomp]
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int loopback;
static char page[4096] __attribute__((aligned(4096)));

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

static void job_getppid(void)
{
	syscall(SYS_getppid);
}

static void job_open(void)
{
	close(open("/dev/null", O_RDONLY));
}

static void job_read(void)
{
	static int zero;

	zero = zero ?: open("/dev/zero", O_RDONLY);
	read(zero, page, 1);
}

static void job_mprotect(void)
{
	mprotect(page, sizeof(page), PROT_READ | PROT_WRITE);
}

static void job_udp(void)
{
	send(loopback, page, 32, 0);
	recv(loopback, page, 32, MSG_DONTWAIT);
}

__attribute__((noinline, noipa)) void job_call(void)
{
	for (volatile int left = 200; left; left--)
		;
}

static void job_mixed(void)
{
	job_getppid();
	job_open();
	job_call();
}

static void connect_to_self(void)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	socklen_t size = sizeof(address);

	loopback = socket(AF_INET, SOCK_DGRAM, 0);
	if (bind(loopback, (void *)&address, size) ||
	    getsockname(loopback, (void *)&address, &size) ||
	    connect(loopback, (void *)&address, size))
		exit(1);
}

/* The filter reads an argument, so the kernel cannot cache its verdict. */
static void filter_system_calls(void)
{
	struct sock_filter code[200];
	struct sock_fprog filter = { 200, code };

	for (int i = 0; i < 199; i++)
		code[i] = (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 16);
	code[199] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
	if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
		exit(1);
}

int main(int count, char **words)
{
	const char *names[] = { "getppid", "open", "read", "mprotect", "udp", "call", "mixed" };
	void (*jobs[])(void) = {
		job_getppid, job_open, job_read, job_mprotect, job_udp, job_call, job_mixed,
	};
	long done = 0, start, end;
	int job = 0, batch;

	while (strcmp(names[job], words[1]))
		job++;
	if (jobs[job] == job_udp)
		connect_to_self();
	if (count > 3)
		filter_system_calls();
	batch = jobs[job] == job_getppid || jobs[job] == job_read ? 32 : 2;
	start = now();
	do {
		for (int i = 0; i < batch; i++)
			jobs[job]();
		done += batch;
		/* With an instruction-count clock, a timer would always sample the same instructions. */
		for (volatile int left = random() % 256; left; left--)
			;
	} while ((end = now()) < start + atol(words[2]) * 1000000);
	printf("%ld %ld\n", done, end - start);
	return 0;
}

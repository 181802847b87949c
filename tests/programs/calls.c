/* Makes calls of known count and duration. Usage: calls JOB COUNT */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define TIMED __attribute__((noinline, noipa))

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

TIMED void spin(long ns)
{
	for (long end = now() + ns; now() < end;)
		;
}

/* Each recursion level has 3 ms of self time. */
TIMED void recurse(int levels)
{
	if (levels > 1)
		recurse(levels - 1);
	usleep(3000);
	asm volatile("");
}

TIMED void maybe_die(int dies)
{
	if (dies)
		syscall(60 /* exit, of this thread alone */, 0);
}

static void *dying(void *unused)
{
	maybe_die(1);
	return NULL;
}

int main(int count, char **words)
{
	size_t (*volatile length)(const char *) = strlen;
	const char *job = words[1];
	pthread_t thread;

	for (long left = atol(words[2]); left > 0; left--) {
		if (!strcmp(job, "spin")) {
			spin(300000);
		} else if (!strcmp(job, "long")) {
			spin(4400000000L);
		} else if (!strcmp(job, "recurse")) {
			recurse(4);
		} else if (!strcmp(job, "strlen")) {
			length(job);
		} else if (!strcmp(job, "getppid")) {
			getppid();
		} else if (!strcmp(job, "die")) {
			pthread_create(&thread, NULL, dying, NULL);
			pthread_join(thread, NULL);
			maybe_die(0);
		}
	}
	return 0;
}

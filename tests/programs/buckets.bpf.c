/* Returns the histogram bucket of a duration. */
#include "histogram.h"

struct question {
	struct scale scale;
	__u64 ns;
	__u64 bucket;
};

SHARED_ARRAY(questions, struct question);

SEC("tc")
int bucket(struct __sk_buff *packet)
{
	struct question *question = lookup_entry(&questions, 0);

	if (question)
		question->bucket = get_bucket_index(question->ns, &question->scale);
	return 0;
}

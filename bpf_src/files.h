/*
 * Resolves bpfstat's own descriptors to kernel objects, for programs that BPF_PROG_TEST_RUN runs in
 * the calling task.
 */
#pragma once

#include "kernel.h"
#include <linux/magic.h>

static __always_inline struct file *get_file(__u32 fd)
{
	struct task_struct *task = (void *)bpf_get_current_task();
	struct file *file;

	bpf_probe_read_kernel(&file, sizeof(file), BPF_CORE_READ(task, files, fdt, fd) + fd);
	return file;
}

/* Returns the program, link or map at a file in bpffs, or NULL. */
static __always_inline void *get_pinned_object(struct file *file)
{
	return BPF_CORE_READ(file, f_inode, i_sb, s_magic) == BPF_FS_MAGIC
		? BPF_CORE_READ(file, f_inode, i_private) : NULL;
}

/* Returns 0 unless the address is that of a program, whose auxiliary data points back at it. */
static __always_inline __u32 get_program_id(struct bpf_prog *program)
{
	return program && BPF_CORE_READ(program, aux, prog) == program
		? BPF_CORE_READ(program, aux, id) : 0;
}

/* Returns the id of a pinned program, or of a pinned link's program, or else 0. */
static __always_inline __u32 get_pinned_program_id(void *pinned)
{
	return get_program_id(pinned)
		?: get_program_id(BPF_CORE_READ((struct bpf_link *)pinned, prog));
}

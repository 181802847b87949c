/* The members of kernel structs that our programs read. CO-RE relocates their offsets. */
#pragma once

#include "bpfstat.h"
#include <bpf/bpf_core_read.h>

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
typedef struct {
	__s64 counter;
} atomic64_t;

struct bpf_prog_aux {
	atomic64_t refcnt;
	__u32 id;
	struct bpf_prog *prog;
	struct bpf_map **used_maps;
	bool sleepable; /* until Linux 6.9 */
};

struct bpf_prog {
	__u16 sleepable : 1; /* since Linux 6.9 */
	struct bpf_prog_aux *aux;
};

struct bpf_map_ops {
	void (*map_free)(struct bpf_map *map);
};

struct bpf_map {
	const struct bpf_map_ops *ops;
	enum bpf_map_type map_type;
	__u32 max_entries;
	__u32 map_flags;
	__u32 id;
	char name[BPF_OBJ_NAME_LEN];
	__s64 *elem_count; /* since Linux 6.6 */
};

struct bpf_array {
	struct bpf_map map;
	void *ptrs[];
};

struct bpf_link {
	enum bpf_link_type type;
	struct bpf_prog *prog;
};

struct bpf_struct_ops_link { /* since Linux 6.4 */
	struct bpf_map *map;
};

struct super_block {
	unsigned long s_magic;
};

struct inode {
	struct super_block *i_sb;
	void *i_private;
};

struct file {
	struct inode *f_inode;
	void *private_data;
};

struct fdtable {
	struct file **fd;
};

struct files_struct {
	struct fdtable *fdt;
};

struct task_struct {
	struct files_struct *files;
};

struct bpf_iter_meta {
	struct seq_file *seq;
};

struct bpf_iter__bpf_prog {
	struct bpf_iter_meta *meta;
	struct bpf_prog *prog;
};

struct bpf_iter__bpf_map {
	struct bpf_iter_meta *meta;
	struct bpf_map *map;
};
#pragma clang attribute pop

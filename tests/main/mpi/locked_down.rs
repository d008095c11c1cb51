//! Ranks on hosts that deny ptrace or user namespaces.

use super::continues;
use crate::harness::{Mpi, on_each_mpi};
use crate::locked_down::{deny_both, deny_ptrace, deny_user_namespaces, on_strict_host};

on_each_mpi!(without_ptrace, without_user_namespaces, without_either);

fn without_ptrace(mpi: Mpi) {
    on_strict_host(deny_ptrace, || continues(mpi, "standard_sends_arrive_once", 2));
}

fn without_user_namespaces(mpi: Mpi) {
    on_strict_host(deny_user_namespaces, || continues(mpi, "threads_call_mpi_at_once", 2));
}

fn without_either(mpi: Mpi) {
    on_strict_host(deny_both, || continues(mpi, "silent_rank_is_awaited_in_a_broadcast", 2));
}

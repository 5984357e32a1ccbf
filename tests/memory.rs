//! Memory, counted by the allocator. The counts are deterministic.

#[path = "support/mod.rs"]
mod support;

use std::collections::VecDeque;
use std::fmt::Write;

use allocation_counter::measure;
use tower_fair_admission::{Charge, Ticket};

use crate::support::{admission, counts, policy, poll_once};

const MIB: f64 = (1 << 20) as f64;

/// The most memory held, in MiB, while `count` tenants send one request each: in turn 50,000 that
/// run at once, and 50,000 that wait in a queue a hundred long and so run up debts.
fn peak_for_one_shot_tenants(count: usize, id_length: usize, grouped: bool) -> f64 {
    let memory = measure(|| {
        let admission = admission(policy(1).charge(Charge::Cost));
        let (mut waiting, mut id) = (VecDeque::new(), String::new());
        for n in 0..count {
            id.clear();
            write!(id, "{n:0id_length$}").unwrap();
            let ticket = Ticket::new(&id).cost(if n % 7 == 0 { 100_000 } else { 1 });
            waiting.push_back(Box::pin(admission.acquire(if grouped {
                ticket.group(&id)
            } else {
                ticket
            })));
            while waiting.len() > n / 50_000 % 2 * 100 {
                let mut next = waiting.pop_front().unwrap();
                if poll_once(next.as_mut()).is_pending() {
                    waiting.push_back(next);
                }
            }
        }
        drop(waiting);
        assert_eq!(counts(&admission), (0, 0));
        assert!(admission.snapshot().tracked_tenants() <= 65_536);
    });
    let peak = memory.bytes_max as f64 / MIB;
    println!("{count} tenants, ids of {id_length} bytes, grouped {grouped}: {peak:.1} MiB");
    peak
}

#[test]
fn ten_million_one_shot_tenants_fit_in_32_mib() {
    assert!(peak_for_one_shot_tenants(10_000_000, 16, false) < 32.0);
}

#[test]
fn a_long_id_adds_at_most_256_bytes() {
    let (short, long) = (
        peak_for_one_shot_tenants(70_000, 16, false),
        peak_for_one_shot_tenants(70_000, 2_000, false),
    );
    assert!(long - short <= 65_536.0 * 256.0 / MIB + 0.1);
}

#[test]
fn one_shot_groups_are_forgotten_with_their_tenants() {
    assert!(
        peak_for_one_shot_tenants(600_000, 16, true)
            <= peak_for_one_shot_tenants(200_000, 16, true) * 1.1
    );
}

//! Finds a request's route: its method and path, with the ids replaced.
//!
//! A route is known by a key, which is a hash of its segments. Requests work that out from a published
//! set of the prefixes that have settled, and take the lock only for a new path and for a sample.

#![cfg_attr(not(feature = "http"), allow(dead_code))]

mod tree;

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::BuildHasher;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arc_swap::ArcSwap;
use foldhash::fast::RandomState;

use self::tree::{Step, Tree};
use crate::name::Name;

/// Segments beyond this many make no difference to the route.
const MAX_DEPTH: usize = 8;
/// One request in this many on each thread is counted, although its path has settled.
const SAMPLING: u8 = 64;
/// A segment of this many bytes is an id if it has a digit, and a longer one always is.
const ID_BYTES: (usize, usize) = (16, 48);

/// What a route is found from.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) method: &'a str,
    pub(crate) path: &'a str,
    /// The path of a gRPC call has no ids, however many methods there are.
    pub(crate) is_rpc: bool,
}

impl<'a> Target<'a> {
    /// The method, and then the segments. `None` stands for one that looks like an id.
    fn segments(self) -> impl Iterator<Item = Option<&'a str>> {
        let segments = self.path.split('/').filter(|segment| !segment.is_empty()).take(MAX_DEPTH);
        let named = segments.map(move |it| Some(it).filter(|it| self.is_rpc || !looks_like_id(it)));
        [Some(self.method)].into_iter().chain(named)
    }
}

/// Numbers, UUIDs, hashes and tokens look like ids. `v2` and `oauth2` do not.
fn looks_like_id(segment: &str) -> bool {
    let digits = segment.bytes().filter(u8::is_ascii_digit).count();
    match segment.len() {
        length if length > ID_BYTES.1 => true,
        length if length >= ID_BYTES.0 => digits > 1,
        length => digits == length || digits > 2,
    }
}

pub(crate) struct RouteFinder {
    is_on: AtomicBool,
    /// The key of each settled prefix, and whether its unknown next segments are ids.
    settled: ArcSwap<HashMap<u64, bool, RandomState>>,
    tree: Mutex<Tree>,
    hasher: RandomState,
}

impl Default for RouteFinder {
    fn default() -> Self {
        let (is_on, settled, tree, hasher) = Default::default();
        Self { is_on, settled, tree, hasher }
    }
}

impl RouteFinder {
    pub(crate) fn switch(&self, is_on: bool) {
        self.is_on.store(is_on, Relaxed);
    }

    fn tree(&self) -> MutexGuard<'_, Tree> {
        self.tree.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn key(&self, parent: u64, segment: Option<&str>) -> u64 {
        self.hasher.hash_one((parent, segment)) | 1
    }

    pub(crate) fn find(&self, target: Target, tenant: &Name) -> Option<NonZeroU64> {
        thread_local!(static CALLS: Cell<u8> = const { Cell::new(0) });
        if !self.is_on.load(Relaxed) {
            return None;
        }
        let is_sampled = CALLS.replace(CALLS.get().wrapping_add(1)) % SAMPLING == 0;
        let settled = if is_sampled { None } else { self.look_up(target) };
        NonZeroU64::new(settled.unwrap_or_else(|| self.learn(target, tenant)))
    }

    fn look_up(&self, target: Target) -> Option<u64> {
        let (settled, mut key, mut has_ids) = (self.settled.load(), 0, false);
        for segment in target.segments() {
            let known = |key| Some((key, *settled.get(&key)?));
            let id = || known(self.key(key, None)).filter(|_| has_ids);
            (key, has_ids) = known(self.key(key, segment)).or_else(id)?;
        }
        Some(key)
    }

    #[cold]
    fn learn(&self, target: Target, tenant: &Name) -> u64 {
        let (mut tree, tenant) = (self.tree(), self.hasher.hash_one(tenant) as u32);
        let key = target.segments().try_fold(0, |parent, segment| {
            let (named, id) = (self.key(parent, segment), self.key(parent, None));
            tree.descend(Step { parent, named, id, segment, tenant, is_rpc: target.is_rpc })
                .ok_or(parent)
        });
        if let Some(settled) = tree.take_change() {
            self.settled.store(Arc::new(settled));
        }
        key.unwrap_or_else(|deepest| deepest)
    }

    /// The route's name, without the segments that could be secret.
    pub(crate) fn name(&self, key: u64) -> String {
        self.tree().name(key)
    }
}

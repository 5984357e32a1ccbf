//! The prefixes of the paths that have been seen, in a tree of bounded size.
//!
//! A place in a path is taken to hold ids once it has had many values. The values that several tenants
//! use stay there, so a scan of paths that do not exist costs no route that is in use.

use std::collections::HashMap;

use foldhash::fast::RandomState;

const MAX_NODES: usize = 2048;
/// When the tree is full, it is swept after this many new prefixes have found no place.
const MISSES_FOR_A_SWEEP: u32 = 256;
/// A place holds ids once it has had this many values that recur, or this many of any kind.
const MANY_RECURRING: usize = 32;
const MANY: u16 = 64;
/// A gRPC service may have this many methods.
const MANY_METHODS: u16 = 512;
/// A segment recurs once it has been counted this often, and has settled at the second figure.
const RECURRING: u8 = 2;
const SETTLED: u8 = 16;
/// A segment is no secret once this many tenants have used it.
const SEVERAL: usize = 3;
/// A place that holds ids watches this many values, to find those that several tenants use.
const CANDIDATES: usize = 64;

/// One segment of a request, with the keys that it has as a name and as an id.
#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    pub(super) parent: u64,
    pub(super) named: u64,
    pub(super) id: u64,
    pub(super) segment: Option<&'a str>,
    pub(super) tenant: u32,
    pub(super) is_rpc: bool,
}

/// The first few tenants that have used a segment.
#[derive(Clone, Default)]
struct Users(arrayvec::ArrayVec<u32, SEVERAL>);

impl Users {
    fn add(&mut self, tenant: u32) {
        if !self.0.contains(&tenant) {
            _ = self.0.try_push(tenant);
        }
    }

    fn are_several(&self) -> bool {
        self.0.is_full()
    }
}

#[derive(Default)]
struct Node {
    parent: u64,
    /// It is `None` for an id.
    segment: Option<Box<str>>,
    users: Users,
    /// It is halved at each sweep.
    hits: u8,
    is_settled: bool,
    /// How many names have followed it, and how many of those recur.
    names: u16,
    recurring_names: u16,
    /// Whether the next segment is an id, unless it is a known name.
    has_ids: bool,
}

#[derive(Default)]
pub(super) struct Tree {
    /// The root, whose key is zero, is the parent of the methods.
    nodes: HashMap<u64, Node, RandomState>,
    candidates: Vec<(u64, Users)>,
    misses: u32,
    has_changed: bool,
}

impl Tree {
    /// Counts a segment, and returns the key of the prefix that ends with it, if there is room for that.
    pub(super) fn descend(&mut self, step: Step) -> Option<u64> {
        let parent = self.nodes.entry(step.parent).or_default();
        let is_new_name = step.segment.is_some() && !parent.has_ids;
        let is_name = self.nodes.contains_key(&step.named) || is_new_name || self.is_promoted(step);
        let (key, segment) = if is_name { (step.named, step.segment) } else { (step.id, None) };
        if !self.nodes.contains_key(&key) {
            self.add(key, step.parent, segment)?;
        }
        let node = self.nodes.get_mut(&key)?;
        node.users.add(step.tenant);
        node.hits = node.hits.saturating_add(1);
        let is_settling = !node.is_settled && (node.hits >= SETTLED || node.users.are_several());
        node.is_settled |= is_settling;
        self.has_changed |= is_settling;
        let begins_to_recur = node.hits == RECURRING && segment.is_some();
        let parent = self.nodes.get_mut(&step.parent)?;
        parent.recurring_names = parent.recurring_names.saturating_add(begins_to_recur.into());
        let has_many_ids = usize::from(parent.recurring_names) > MANY_RECURRING && !step.is_rpc;
        if !parent.has_ids
            && (has_many_ids || parent.names > if step.is_rpc { MANY_METHODS } else { MANY })
        {
            (parent.has_ids, self.has_changed) = (true, true);
            let is_kept =
                |node: &Node| node.users.are_several() || (node.hits >= RECURRING && !has_many_ids);
            self.remove(|node| {
                node.parent == step.parent && node.segment.is_some() && !is_kept(node)
            });
            return self.descend(step);
        }
        Some(key)
    }

    /// Whether a value in a place that holds ids has now been used by several tenants.
    fn is_promoted(&mut self, Step { named, segment, tenant, .. }: Step) -> bool {
        if segment.is_none() {
            return false;
        }
        self.candidates.resize(CANDIDATES, Default::default());
        let (key, users) = &mut self.candidates[(named >> 1) as usize % CANDIDATES];
        if *key != named {
            (*key, *users) = (named, Users::default());
        }
        users.add(tenant);
        // Popular ids must not fill the tree.
        users.are_several() && self.nodes.len() < MAX_NODES / 2
    }

    fn add(&mut self, key: u64, parent: u64, segment: Option<&str>) -> Option<()> {
        if self.nodes.len() >= MAX_NODES {
            self.misses += 1;
            if self.misses >= MISSES_FOR_A_SWEEP {
                self.sweep();
            }
            return None;
        }
        let names = &mut self.nodes.get_mut(&parent)?.names;
        *names = names.saturating_add(segment.is_some().into());
        let segment = segment.map(|text| crate::name::Name::new(text).as_str().into());
        self.nodes.insert(key, Node { parent, segment, ..Node::default() });
        Some(())
    }

    /// Forgets the prefixes that were seen once, or that one tenant used and has not for long.
    fn sweep(&mut self) {
        self.misses = 0;
        self.remove(|node| node.hits < RECURRING && !node.users.are_several());
        for node in self.nodes.values_mut() {
            node.hits -= node.hits / 4;
        }
    }

    /// Removes these prefixes, and all that start with them.
    fn remove(&mut self, is_removed: impl Fn(&Node) -> bool) {
        self.nodes.retain(|&key, node| key == 0 || !is_removed(node));
        loop {
            let is_orphan = |(&key, node): (&u64, &Node)| {
                (!self.nodes.contains_key(&node.parent)).then_some(key)
            };
            let orphans: Vec<_> = self.nodes.iter().filter_map(is_orphan).collect();
            if orphans.is_empty() {
                break;
            }
            for key in orphans {
                self.nodes.remove(&key);
            }
        }
        self.has_changed = true;
    }

    /// The settled prefixes, if they have changed since the last call.
    pub(super) fn take_change(&mut self) -> Option<HashMap<u64, bool, RandomState>> {
        let settled = self.nodes.iter().filter(|(_, node)| node.is_settled);
        let settled = settled.map(|(&key, node)| (key, node.has_ids));
        std::mem::take(&mut self.has_changed).then(|| settled.collect())
    }

    pub(super) fn name(&self, key: u64) -> String {
        let nodes = std::iter::successors(self.nodes.get(&key), |node| {
            self.nodes.get(&node.parent).filter(|_| node.parent != 0)
        });
        let shown = nodes.map(|node| match &node.segment {
            None => "{id}",
            Some(text) if node.parent == 0 || node.users.are_several() => text,
            Some(_) => "*",
        });
        let mut segments: Vec<_> = shown.collect();
        let Some(method) = segments.pop() else { return "other".to_owned() };
        segments.reverse();
        format!("{method} /{}", segments.join("/"))
    }
}

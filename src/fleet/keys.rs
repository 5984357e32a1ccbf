//! The names of a fleet's keys.

use std::fmt::Write;

/// The keys of one partition. They share a hash tag, and so a cluster's slot.
pub(super) struct Keys(pub(super) [String; 6]);

impl Keys {
    pub(super) fn new(fleet: &str, partition: &str) -> Self {
        Self::tagged(fleet, &escaped(partition))
    }

    /// Keys that no partition has, for trying the server out.
    pub(super) fn for_check(fleet: &str) -> Self {
        Self::tagged(fleet, "~check")
    }

    fn tagged(fleet: &str, partition: &str) -> Self {
        let tag = format!("{}:{partition}", escaped(fleet));
        Self(
            ["leases", "reports", "demands", "buckets", "changes", "windows"]
                .map(|name| key(&tag, name)),
        )
    }
}

pub(super) fn overrides(fleet: &str) -> String {
    key(&escaped(fleet), "overrides")
}

fn key(tag: &str, name: &str) -> String {
    format!("fair-admission:v1:{{{tag}}}:{name}")
}

fn escaped(name: &str) -> String {
    name.bytes().fold(String::new(), |mut text, byte| {
        match byte {
            b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b'-' | b'_' | b'.' => text.push(byte.into()),
            _ => _ = write!(text, "%{byte:02X}"),
        }
        text
    })
}

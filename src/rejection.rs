//! Why a request did not run.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::name::Name;
use crate::ticket::Class;

/// The cause of a [`Rejection`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The tenant already has as many requests waiting as it may.
    TenantQueueFull,
    /// The request could not run at once, and there was no place for it to wait.
    QueueFull,
    /// The request was waiting, and gave up its place to one with a better claim.
    Displaced,
    /// The request waited for as long as it may.
    TimedOut,
    /// The admission is [closed](crate::Admission::close).
    Closed,
    /// The extractor gave the request no ticket.
    Refused,
    /// The ticket names a partition that is not declared, and the policy refuses those.
    UnknownPartition,
    /// The policy, or an [`Override`](crate::Override), blocks the tenant.
    Blocked,
    /// The request gave up its slot to one of a higher class, before its response began.
    Preempted,
    /// The request lost its slot because its response made no progress for the idle timeout.
    Idle,
    /// A [`Rate`](crate::Rate), or an upstream's limit, would not let the request start in time.
    RateLimited,
}

impl Reason {
    /// In the order of declaration.
    pub(crate) const ALL: [Self; 11] = [
        Self::TenantQueueFull,
        Self::QueueFull,
        Self::Displaced,
        Self::TimedOut,
        Self::Closed,
        Self::Refused,
        Self::UnknownPartition,
        Self::Blocked,
        Self::Preempted,
        Self::Idle,
        Self::RateLimited,
    ];

    /// A stable code in snake case, as in metric labels and HTTP responses.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::TenantQueueFull => "tenant_queue_full",
            Self::QueueFull => "queue_full",
            Self::Displaced => "displaced",
            Self::TimedOut => "timed_out",
            Self::Closed => "closed",
            Self::Refused => "refused",
            Self::UnknownPartition => "unknown_partition",
            Self::Blocked => "blocked",
            Self::Preempted => "preempted",
            Self::Idle => "idle",
            Self::RateLimited => "rate_limited",
        }
    }

    /// Whether the same request may succeed later.
    pub fn is_retryable(self) -> bool {
        !matches!(self, Self::Refused | Self::UnknownPartition | Self::Blocked)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::TenantQueueFull => "the tenant has too many requests waiting",
            Self::QueueFull => "the queue is full",
            Self::Displaced => "the request lost its place in a full queue",
            Self::TimedOut => "the request waited too long for a slot",
            Self::Closed => "the service is shutting down",
            Self::Refused => "the request was not accepted for any tenant",
            Self::UnknownPartition => "the request names an unknown partition",
            Self::Blocked => "the tenant is blocked",
            Self::Preempted => "the request lost its slot to a more urgent one",
            Self::Idle => "the response made no progress for too long",
            Self::RateLimited => "the rate limit is used up",
        })
    }
}

/// A reason with its advice on when to come back: a rejection before it has its names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Verdict {
    pub(crate) reason: Reason,
    pub(crate) class: Class,
    pub(crate) retry_after_millis: u32,
}

impl Verdict {
    /// For a reason that waiting does not cure.
    pub(crate) fn permanent(reason: Reason, class: Class) -> Self {
        Self { reason, class, retry_after_millis: 60_000 }
    }

    /// With advice to come back after exactly this long, or a moment more.
    pub(crate) fn after(reason: Reason, class: Class, wait: Duration) -> Self {
        let millis = wait.as_nanos().div_ceil(1_000_000).max(1);
        Self { reason, class, retry_after_millis: millis.try_into().unwrap_or(u32::MAX) }
    }
}

/// The error for a request that was not admitted, or whose slot was taken back.
///
/// Its `Display` text leaves out the tenant, so it is safe to log and to send to the client.
///
/// ```
/// use tower_fair_admission::{Admission, Policy, Reason, Ticket};
///
/// let admission = Admission::new(Policy::builder().capacity(1).build()?);
/// let _running = admission.try_acquire(Ticket::new("acme"))?;
/// let rejection = admission.try_acquire(Ticket::new("acme")).unwrap_err();
/// assert_eq!(rejection.reason(), Reason::QueueFull);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rejection {
    pub(crate) verdict: Verdict,
    pub(crate) tenant: Name,
    pub(crate) partition: Arc<Name>,
    /// In microseconds, up to about an hour. A wider field would make every `Result` larger.
    pub(crate) waited_micros: u32,
}

impl Rejection {
    /// Why the request was rejected.
    pub fn reason(&self) -> Reason {
        self.verdict.reason
    }

    /// How long to wait before trying again: from 1 to 60 seconds, estimated from the tenant's
    /// backlog and the rate at which it drains, with jitter. It is always 60 where a retry
    /// [cannot help](Reason::is_retryable). Where a rate is in the way, it is the time until that allows
    /// the request, however short or long.
    pub fn retry_after(&self) -> Duration {
        Duration::from_millis(self.verdict.retry_after_millis.into())
    }

    pub(crate) fn waited(&self) -> Duration {
        Duration::from_micros(self.waited_micros.into())
    }

    /// The ticket's tenant. It is empty for [`Reason::Refused`], where there was no ticket.
    pub fn tenant(&self) -> &str {
        self.tenant.as_str()
    }

    /// The partition that rejected the request. A policy without partitions has one, `default`.
    pub fn partition(&self) -> &str {
        self.partition.as_str()
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "request rejected: {}", self.reason())
    }
}

impl std::error::Error for Rejection {}

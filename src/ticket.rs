//! What a request says about itself.

use std::fmt;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use crate::name::Name;
use crate::weight::Weight;

/// The most that one request can cost.
pub(crate) const MAX_COST: u64 = 1 << 32;

/// How urgent a request is. A higher class goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Class {
    /// Work that nobody is watching, such as batch jobs.
    Bulk,
    /// Ordinary requests.
    #[default]
    Default,
    /// A person is waiting for the answer.
    Interactive,
    /// The service's own work.
    System,
}

impl Class {
    /// From the lowest to the highest.
    pub(crate) const ALL: [Self; 4] = [Self::Bulk, Self::Default, Self::Interactive, Self::System];

    /// The name in lower case, as in metric labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Bulk => "bulk",
            Self::Default => "default",
            Self::Interactive => "interactive",
            Self::System => "system",
        }
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// One value for each class.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct PerClass<T>(pub(crate) [T; 4]);

impl<T> PerClass<T> {
    pub(crate) fn from_fn(value: impl FnMut(Class) -> T) -> Self {
        Self(Class::ALL.map(value))
    }
}

impl<T> Index<Class> for PerClass<T> {
    type Output = T;

    fn index(&self, class: Class) -> &T {
        &self.0[class as usize]
    }
}

impl<T> IndexMut<Class> for PerClass<T> {
    fn index_mut(&mut self, class: Class) -> &mut T {
        &mut self.0[class as usize]
    }
}

/// Whose request this is, and how it should be queued.
///
/// A ticket is trusted: fill it from what your authentication established, not from what the
/// client claims. No value on it causes an error or a panic. Making one allocates nothing while
/// each name is at most 39 bytes long.
///
/// ```
/// use tower_fair_admission::{Class, Ticket};
///
/// let ticket = Ticket::new("acme").class(Class::Interactive).cost(1_200);
/// assert_eq!(ticket.tenant(), "acme");
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use = "a ticket does nothing until it is used to acquire a permit"]
pub struct Ticket {
    pub(crate) tenant: Name,
    pub(crate) partition: Option<Name>,
    pub(crate) profile: Option<Name>,
    pub(crate) group: Option<Name>,
    pub(crate) tier: Option<Name>,
    pub(crate) route: Option<Name>,
    pub(crate) class: Class,
    pub(crate) cost: u64,
    pub(crate) weight: Option<Weight>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) exempt: bool,
    pub(crate) release_at_head: bool,
}

impl Ticket {
    /// A ticket of [`Class::Default`] and cost 1.
    #[inline]
    pub fn new(tenant: impl AsRef<str>) -> Self {
        Self {
            tenant: Name::new(tenant.as_ref()),
            partition: None,
            profile: None,
            group: None,
            tier: None,
            route: None,
            class: Class::Default,
            cost: 1,
            weight: None,
            timeout: None,
            exempt: false,
            release_at_head: false,
        }
    }

    /// The tenant's id. One longer than 240 bytes reads as its start and a digest of the whole.
    pub fn tenant(&self) -> &str {
        self.tenant.as_str()
    }

    /// Sets the priority class.
    #[inline]
    pub fn class(mut self, class: Class) -> Self {
        self.class = class;
        self
    }

    /// Sets the cost, clamped to `1..=2^32`. [`Charge`](crate::Charge) says how it is used.
    #[inline]
    pub fn cost(mut self, cost: u64) -> Self {
        self.set_cost(cost);
        self
    }

    #[inline]
    pub(crate) fn set_cost(&mut self, cost: u64) {
        self.cost = cost.clamp(1, MAX_COST);
    }

    /// Names the partition to run in. Without one, the request goes to the default partition.
    pub fn partition(mut self, name: impl AsRef<str>) -> Self {
        self.partition = Some(Name::new(name.as_ref()));
        self
    }

    /// Names the profile, usually a model. Names that the policy does not declare share one.
    pub fn profile(mut self, name: impl AsRef<str>) -> Self {
        self.profile = Some(Name::new(name.as_ref()));
        self
    }

    /// Names the group whose share the tenant draws on, unless the policy gives it one.
    pub fn group(mut self, name: impl AsRef<str>) -> Self {
        self.group = Some(Name::new(name.as_ref()));
        self
    }

    /// Names the tenant's [tier](crate::PolicyBuilder::tier). The tenant's latest ticket decides, and
    /// an undeclared name means none.
    pub fn tier(mut self, name: impl AsRef<str>) -> Self {
        self.tier = Some(Name::new(name.as_ref()));
        self
    }

    /// Names the endpoint, such as `/users/{id}`. A controller compares latencies within one tenant and
    /// route, so a shift from quick endpoints to slow ones does not look like overload. It has no effect
    /// on the order of requests, and any number of names takes bounded memory.
    pub fn route(mut self, name: impl AsRef<str>) -> Self {
        self.route = Some(Name::new(name.as_ref()));
        self
    }

    /// Sets the tenant's weight. It is ignored if the policy has an entry for the tenant or its tier, even
    /// one without a weight, or gives the default tenant a weight.
    ///
    /// The tenant's latest ticket decides, for its waiting requests too. A weight that is not
    /// finite and positive is ignored; others are clamped to `1e-6..=1e6`.
    pub fn weight(mut self, weight: f64) -> Self {
        self.weight = Weight::clamped(weight).or(self.weight);
        self
    }

    /// Bounds the wait in the queue. The class's timeout still applies if it is shorter.
    /// Under [`deadline_aware`](crate::PolicyBuilder::deadline_aware) it is the client's deadline, and the
    /// wait ends early enough to leave time for an answer.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Lets the request run at once, without a slot or a charge, even after
    /// [`close`](crate::Admission::close). For health checks and calls back into the same service.
    pub fn exempt(mut self) -> Self {
        self.exempt = true;
        self
    }

    /// Makes the HTTP layer free the slot at the response head instead of the end of the body.
    /// For streams that stay open but cost nothing, such as notifications.
    pub fn release_at_head(mut self) -> Self {
        self.release_at_head = true;
        self
    }
}

//! What a request says about itself.

use std::any::Any;
use std::fmt;
use std::num::NonZeroU64;
use std::ops::{Index, IndexMut};
use std::panic::RefUnwindSafe;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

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

/// Reads a name that [`Class::as_str`] gives, in any letter case.
impl FromStr for Class {
    type Err = ParseClassError;

    fn from_str(text: &str) -> Result<Self, ParseClassError> {
        let is_named = |class: &Self| text.eq_ignore_ascii_case(class.as_str());
        Self::ALL.into_iter().find(is_named).ok_or(ParseClassError)
    }
}

/// The error for a text that is not the name of a [`Class`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParseClassError;

impl fmt::Display for ParseClassError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a class must be `bulk`, `default`, `interactive` or `system`")
    }
}

impl std::error::Error for ParseClassError {}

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

/// When a caller gives up.
pub(crate) type Deadline = Instant;

/// Where a ticket came from, which only the admission reads. It makes no difference between tickets.
#[derive(Clone, Default)]
pub(crate) struct Attachment(Option<Arc<dyn Attached>>);

trait Attached: Send + Sync + RefUnwindSafe {
    fn into_any(self: Arc<Self>) -> Arc<dyn Any + Send + Sync>;
}

impl<T: Any + Send + Sync + RefUnwindSafe> Attached for T {
    fn into_any(self: Arc<Self>) -> Arc<dyn Any + Send + Sync> {
        self
    }
}

impl Attachment {
    pub(crate) fn new<T: Any + Send + Sync + RefUnwindSafe>(value: Arc<T>) -> Self {
        Self(Some(value))
    }

    pub(crate) fn is_some(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn get<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.0.clone()?.into_any().downcast().ok()
    }
}

impl PartialEq for Attachment {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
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
    pub(crate) subtenant: Option<Name>,
    pub(crate) partition: Option<Name>,
    pub(crate) profile: Option<Name>,
    pub(crate) group: Option<Name>,
    pub(crate) tier: Option<Name>,
    pub(crate) route: Option<Name>,
    /// The key of the route that the HTTP layer has found, if the ticket names none.
    pub(crate) found_route: Option<NonZeroU64>,
    pub(crate) class: Class,
    pub(crate) cost: u64,
    pub(crate) slots: u16,
    pub(crate) weight: Option<Weight>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) deadline: Option<Deadline>,
    pub(crate) attachment: Attachment,
    pub(crate) exempt: bool,
    pub(crate) release_at_head: bool,
}

impl Ticket {
    /// A ticket of [`Class::Default`] and cost 1.
    #[inline]
    pub fn new(tenant: impl AsRef<str>) -> Self {
        Self {
            tenant: Name::new(tenant.as_ref()),
            subtenant: None,
            partition: None,
            profile: None,
            group: None,
            tier: None,
            route: None,
            found_route: None,
            class: Class::Default,
            cost: 1,
            slots: 1,
            weight: None,
            timeout: None,
            deadline: None,
            attachment: Attachment(None),
            exempt: false,
            release_at_head: false,
        }
    }

    /// The tenant's id. One longer than 240 bytes reads as its start and a digest of the whole.
    pub fn tenant(&self) -> &str {
        self.tenant.as_str()
    }

    /// Names the user, key or component within the tenant.
    ///
    /// Subtenants share their tenant's part equally, and tickets without one count as one subtenant.
    /// Weight, tier, caps and blocks stay the tenant's, so more subtenants gain nothing. When the tenant
    /// has no place left in the queue, the subtenant with the most waiting gives one up. Any number of
    /// names takes bounded memory.
    pub fn subtenant(mut self, name: impl AsRef<str>) -> Self {
        self.subtenant = Some(Name::new(name.as_ref()));
        self
    }

    /// Takes this many slots together, for an export or a fan-out that needs several connections.
    /// Joined calls of [`acquire`](crate::Admission::acquire) can deadlock, and this cannot.
    ///
    /// The request takes one place in the queue, and is charged slot time for each slot. When its turn
    /// has come, freed slots are kept for it. `count` is clamped to `1..=65_535`, and to what the
    /// request could ever get under the ceiling and its tenant's cap.
    pub fn slots(mut self, count: usize) -> Self {
        self.slots = count.max(1).try_into().unwrap_or(u16::MAX);
        self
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

    /// Names the endpoint, such as `/users/{id}`, in place of the route that the HTTP layer would find.
    ///
    /// Under [`adaptive`](crate::PolicyBuilder::adaptive), each route has its own usual latency, and only the
    /// routes that cause an overload are limited. The name shows on the status page and in logs, but never
    /// in a metric. Any number of names takes bounded memory.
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

    /// Sets when the caller gives up, unless the ticket has an earlier deadline. It bounds the wait as
    /// [`timeout`](Self::timeout) does, and also follows the work to pools and other services. Once it has
    /// passed, the ticket is rejected. The HTTP layer sets it from the request's headers.
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.set_deadline(deadline);
        self
    }

    pub(crate) fn set_deadline(&mut self, deadline: Instant) {
        self.deadline = Some(self.deadline.map_or(deadline, |own| own.min(deadline)));
    }

    /// The time until its [deadline](Self::deadline), if it has one.
    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline - Instant::now())
    }

    pub(crate) fn shorten_timeout(&mut self, timeout: Duration) {
        self.timeout = Some(self.timeout.map_or(timeout, |own| own.min(timeout)));
    }

    /// The part of it that follows the work.
    pub(crate) fn identity(&self) -> Self {
        let Self { class, weight, deadline, .. } = *self;
        let [subtenant, tier, group] = [&self.subtenant, &self.tier, &self.group].map(Clone::clone);
        Self {
            tenant: self.tenant.clone(),
            subtenant,
            tier,
            group,
            class,
            weight,
            deadline,
            ..Self::new("")
        }
    }

    /// Lets the request run at once, without a slot or a charge, even after
    /// [`close`](crate::Admission::close). For health checks, and for calls that come back into the same service
    /// over the network.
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

/// Getters, for code that receives a ticket.
impl Ticket {
    /// The [subtenant](Self::subtenant), if it names one.
    pub fn get_subtenant(&self) -> Option<&str> {
        self.subtenant.as_ref().map(Name::as_str)
    }

    /// The [partition](Self::partition), if it names one.
    pub fn get_partition(&self) -> Option<&str> {
        self.partition.as_ref().map(Name::as_str)
    }

    /// The [profile](Self::profile), if it names one.
    pub fn get_profile(&self) -> Option<&str> {
        self.profile.as_ref().map(Name::as_str)
    }

    /// The [group](Self::group), if it names one.
    pub fn get_group(&self) -> Option<&str> {
        self.group.as_ref().map(Name::as_str)
    }

    /// The [tier](Self::tier), if it names one.
    pub fn get_tier(&self) -> Option<&str> {
        self.tier.as_ref().map(Name::as_str)
    }

    /// The [route](Self::route), if it names one.
    pub fn get_route(&self) -> Option<&str> {
        self.route.as_ref().map(Name::as_str)
    }

    /// The [class](Self::class).
    pub fn get_class(&self) -> Class {
        self.class
    }

    /// The [cost](Self::cost).
    pub fn get_cost(&self) -> u64 {
        self.cost
    }

    /// The number of [slots](Self::slots) that it asks for.
    pub fn get_slots(&self) -> usize {
        self.slots.into()
    }

    /// The [weight](Self::weight), if it has one.
    pub fn get_weight(&self) -> Option<f64> {
        self.weight.map(Weight::get)
    }

    /// The [timeout](Self::timeout), if it has one.
    pub fn get_timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// Whether it is [exempt](Self::exempt).
    pub fn is_exempt(&self) -> bool {
        self.exempt
    }

    /// Whether its slot is [freed at the response head](Self::release_at_head).
    pub fn releases_at_head(&self) -> bool {
        self.release_at_head
    }
}

//! How a request gets its ticket.

use crate::ticket::Ticket;

/// Tells whose request this is.
///
/// It is implemented for closures that return a [`Ticket`], or an `Option` of one. `None` rejects
/// the request with [`Reason::Refused`](crate::Reason::Refused).
///
/// The crate never invents an identity: hand over the one that your authentication established.
/// An extractor is cloned along with its service, so keep large state in an `Arc`.
///
/// ```
/// use tower_fair_admission::{Extractor, Ticket};
///
/// #[derive(Clone)]
/// struct ByPrefix;
///
/// impl Extractor<String> for ByPrefix {
///     fn extract(&self, request: &String) -> Option<Ticket> {
///         request.split_once('/').map(|(tenant, _)| Ticket::new(tenant))
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not make tickets from `{Request}`",
    note = "a closure needs its parameter's type written out, as in `|request: &Request| Ticket::new(..)`, and must return a `Ticket` or an `Option<Ticket>`"
)]
pub trait Extractor<Request> {
    /// The request's ticket, or `None` to refuse it.
    fn extract(&self, request: &Request) -> Option<Ticket>;
}

#[diagnostic::do_not_recommend]
impl<Request, F, T> Extractor<Request> for F
where
    F: Fn(&Request) -> T,
    T: Into<Option<Ticket>>,
{
    #[inline]
    fn extract(&self, request: &Request) -> Option<Ticket> {
        self(request).into()
    }
}

/// Uses the [current](Ticket::current) ticket, for a layer around an outgoing client. Calls without one count
/// as one tenant of their own.
///
/// A `Buffer` calls its service from another task, so put one inside the layer and not outside.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CurrentExtractor;

impl CurrentExtractor {
    /// The extractor.
    pub fn new() -> Self {
        Self
    }
}

impl<Request> Extractor<Request> for CurrentExtractor {
    fn extract(&self, _: &Request) -> Option<Ticket> {
        Some(Ticket::current_or_default())
    }
}

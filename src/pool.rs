//! Fair turns at a connection pool.

use std::fmt;
use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::admission::{Admission, Permit, Provenance, provenance};
use crate::policy::Policy;
use crate::rejection::Rejection;
use crate::ticket::{Class, Ticket};

/// The tenant that the spare connection counts for.
const SPARE: &str = "(second connection)";
/// A waiting request is first considered for that after this long, and then less and less often.
const FIRST_LOOK: Duration = Duration::from_millis(10);
const LAST_LOOK: Duration = Duration::from_secs(1);

/// Shares a pool's connections fairly among the tenants of the [current tickets](Ticket::current).
/// The pool may be sqlx's, deadpool's, bb8's or any other. Clones share it.
///
/// ```
/// use tower_fair_admission::FairPool;
///
/// # async fn handler(pool: deadpool_postgres::Pool) -> Result<(), Box<dyn std::error::Error>> {
/// let db = FairPool::new(pool, 16);
///
/// // In a handler:
/// let client = db.get(|pool| pool.get()).await?;
/// client.query("SELECT 1", &[]).await?;
/// # Ok(()) }
/// ```
///
/// Work without a current ticket is one tenant of its own. The time that a request waits here is no evidence
/// for an [`auto`](Admission::auto) outside.
pub struct FairPool<P>(Arc<Shared<P>>);

struct Shared<P> {
    pool: P,
    admission: Admission,
    /// Requests that hold a connection and wait for another take turns at a spare one. Without it, they
    /// could hold every connection, and each wait for the others.
    spare: Arc<Semaphore>,
}

/// The right to one connection.
struct Slot {
    _permit: Permit,
    _spare: Option<OwnedSemaphorePermit>,
    holder: Option<Arc<Provenance>>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(holder) = &self.holder {
            holder.connections().fetch_sub(1, Relaxed);
        }
    }
}

impl<P> FairPool<P> {
    /// Shares a pool of `size` connections under [`Policy::pool`]. A size of zero counts as one.
    pub fn new(pool: P, size: usize) -> Self {
        Self::with_admission(
            pool,
            Admission::new(Policy::pool(size).build().expect("the preset is a valid policy")),
        )
    }

    /// Shares the pool under a policy of your own, which should start from [`Policy::pool`].
    pub fn with_admission(pool: P, admission: Admission) -> Self {
        Self(Arc::new(Shared { pool, admission, spare: Arc::new(Semaphore::new(1)) }))
    }

    /// The admission before the pool, for the status page, overrides and reloads.
    pub fn admission(&self) -> &Admission {
        &self.0.admission
    }

    /// Waits for the current tenant's turn, and then gets a connection or a transaction with `take`.
    /// The turn lasts until that is dropped.
    ///
    /// # Errors
    ///
    /// If the request is rejected, or `take` fails.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up its place. Dropping the connection in the middle of a query does not stop
    /// the query, so use [`run`](Self::run) for slow ones.
    pub async fn get<'a, C, E, F>(
        &'a self,
        take: impl FnOnce(&'a P) -> F,
    ) -> Result<Pooled<C>, PoolError<E>>
    where
        F: IntoFuture<Output = Result<C, E>>,
    {
        let slot = self.slot().await.map_err(PoolError::Rejected)?;
        Ok(Pooled { connection: take(&self.0.pool).await.map_err(PoolError::Pool)?, slot })
    }

    /// Waits for the current tenant's turn, and then runs `work`, which should use one connection at a time,
    /// in a task of its own.
    ///
    /// ```
    /// # async fn handler(db: tower_fair_admission::FairPool<deadpool_postgres::Pool>) -> Result<(), Box<dyn std::error::Error>> {
    /// db.run(async |pool| Ok::<_, deadpool_postgres::PoolError>(pool.get().await?.query("SELECT 1", &[]).await?)).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the request is rejected, or `work` fails.
    ///
    /// # Panics
    ///
    /// If `work` does, or there is no tokio runtime.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up its place. Work that has begun runs to its end, and keeps its turn until then.
    pub async fn run<T, E, F>(&self, work: impl FnOnce(P) -> F) -> Result<T, PoolError<E>>
    where
        P: Clone,
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Send + 'static,
        E: Send + 'static,
    {
        let slot = self.slot().await.map_err(PoolError::Rejected)?;
        let work = Ticket::current_or_default().scope(work(self.0.pool.clone()));
        match tokio::spawn(async move { (work.await, slot).0 }).await {
            Ok(result) => result.map_err(PoolError::Pool),
            Err(failure) if failure.is_panic() => std::panic::resume_unwind(failure.into_panic()),
            Err(_) => Err(PoolError::Rejected(self.0.admission.closed_rejection())),
        }
    }

    async fn slot(&self) -> Result<Slot, Rejection> {
        let (admission, holder) = (&self.0.admission, provenance(None));
        let (mut ticket, mut has_waited) = (Ticket::current_or_default(), false);
        let mut pending = admission.enter(&mut ticket);
        let mut spare = pin!(self.spare(holder.as_ref(), &ticket));
        let (permit, spare) = poll_fn(|cx| {
            if let Poll::Ready(outcome) = pending.poll(cx) {
                return Poll::Ready(outcome.map(|permit| (permit.hand_over(), None)));
            }
            if !pending.is_waiting() {
                return Poll::Pending;
            }
            if let Some(holder) =
                holder.as_ref().filter(|_| !std::mem::replace(&mut has_waited, true))
            {
                holder.excuse_latency();
            }
            spare.as_mut().poll(cx).map(|(permit, turn)| Ok((permit, Some(turn))))
        })
        .await
        .map_err(|rejection| *rejection)?;
        if let Some(holder) = &holder {
            holder.connections().fetch_add(1, Relaxed);
        }
        Ok(Slot { _permit: permit, _spare: spare, holder: holder.clone() })
    }

    /// Completes if the request holds a connection already, and gets the spare one.
    async fn spare(
        &self,
        holder: Option<&Arc<Provenance>>,
        ticket: &Ticket,
    ) -> (Permit, OwnedSemaphorePermit) {
        let (Shared { admission, spare, .. }, mut pause) = (&*self.0, FIRST_LOOK);
        let is_due = || {
            holder.is_none_or(|it| it.connections().load(Relaxed) > 0)
                && !admission.holds_back(ticket)
        };
        if tokio::runtime::Handle::try_current().is_err() {
            return std::future::pending().await;
        }
        loop {
            tokio::time::sleep(pause).await;
            pause = LAST_LOOK.min(2 * pause);
            if !is_due() {
                continue;
            }
            let Some(turn) = spare.clone().acquire_owned().await.ok().filter(|_| is_due()) else {
                continue;
            };
            if let Ok(permit) = admission.acquire(Ticket::new(SPARE).class(Class::System)).await {
                return (permit, turn);
            }
        }
    }
}

impl<P> Clone for FairPool<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P> fmt::Debug for FairPool<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FairPool").field("admission", &self.0.admission).finish_non_exhaustive()
    }
}

/// A connection or a transaction from a [`FairPool`]. Dropping it ends its tenant's turn.
#[must_use = "dropping it gives the connection back"]
pub struct Pooled<C> {
    // Declared first, so that the pool has it back before the next turn begins.
    connection: C,
    slot: Slot,
}

impl<C> Pooled<C> {
    /// Gives the connection to a method that takes it by value, and keeps the turn until that has finished.
    /// sqlx's transactions need it: `transaction.finish(|it| it.commit()).await`.
    pub async fn finish<F: IntoFuture>(self, end: impl FnOnce(C) -> F) -> F::Output {
        let Self { connection, slot: _slot } = self;
        end(connection).await
    }
}

impl<C> Deref for Pooled<C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.connection
    }
}

impl<C> DerefMut for Pooled<C> {
    fn deref_mut(&mut self) -> &mut C {
        &mut self.connection
    }
}

impl<C> fmt::Debug for Pooled<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pooled").finish_non_exhaustive()
    }
}

/// Why a [`FairPool`] gave no connection, or its work failed.
#[derive(Debug)]
pub enum PoolError<E> {
    /// The request got no turn.
    Rejected(Rejection),
    /// The pool, or the work, gave this error.
    Pool(E),
}

impl<E: fmt::Display> fmt::Display for PoolError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rejected(rejection) => rejection.fmt(f),
            Self::Pool(error) => error.fmt(f),
        }
    }
}

impl<E: std::error::Error> std::error::Error for PoolError<E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        if let Self::Pool(error) = self { error.source() } else { None }
    }
}

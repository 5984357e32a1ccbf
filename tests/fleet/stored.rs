//! What release 0.2 has stored in a server opens whole.

use tokio::time::sleep;
use tower_fair_admission::fleet::Fleet;
use tower_fair_admission::{Reason, TenantPolicy, Ticket};

use crate::support::{eventually, policy, secs};
use crate::{CEILING, Replica, command, server};

/// Two overrides, a removal, and a bucket of 10 a day that lacks 7, in the formats of that release.
const WRITE: &str = "
local key, now = 'fair-admission:v1:{test}:overrides', redis.call('TIME')[1] * 1000
redis.call('HSET', key, 'epoch', '00ff00ff00ff00ff', 'version', 3,
  'tblocked', cmsgpack.pack({ 1, -1, '0;true;;' }),
  'tslowed', cmsgpack.pack({ 2, now + 3600000, '2;false;100/s;5000/min' }),
  'tfreed', cmsgpack.pack({ 3, now + 3600000, '' }))
redis.call('ZADD', 'fair-admission:v1:{test:api}:buckets',
  now + 7 * 8640000, 'r10/86400000000000/10:metered')";

#[tokio::test]
#[ignore = "needs redis-server"]
async fn overrides_and_buckets_of_release_0_2_are_in_force() {
    let server = server();
    command::<()>(&server, &["EVAL", WRITE, "0"]);
    let quota = TenantPolicy::new().request_rate("10/day".parse().unwrap());
    let mut replica = Replica::with(&server, policy(CEILING).tenant("metered", quota));
    let admission = replica.admission.clone();
    replica.tasks.spawn(Fleet::new(server.url(), "test").unwrap().share_overrides(&admission));
    eventually("all is read", || {
        replica.lease() > 0 && admission.snapshot().overrides().len() == 2
    })
    .await;

    let snapshot = admission.snapshot();
    let slowed = snapshot.overrides().iter().find(|it| it.tenant() == "slowed").unwrap();
    assert_eq!((slowed.max_in_flight(), slowed.cost_rate()), (2, "5000/min".parse().ok()));
    assert!(slowed.expires_in().is_some_and(|left| left > secs(3500.0)));
    assert_eq!(
        admission.try_acquire(Ticket::new("blocked")).unwrap_err().reason(),
        Reason::Blocked
    );

    drop(admission.try_acquire(Ticket::new("metered")).unwrap());
    sleep(secs(1.5)).await;
    assert_eq!(
        (0..10).filter(|_| admission.try_acquire(Ticket::new("metered")).is_ok()).count(),
        2
    );
}

//! A reverse proxy that shares any HTTP service fairly. See `docs/proxy.md`.

mod activity;
mod arguments;
mod clients;
mod exchange;
mod forwarding;
mod keys;
mod server;
mod socket;
mod tenants;
mod tunnel;
mod upload;
mod upstream;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use toml::{Table, Value};
use tower::BoxError;
use tower_fair_admission::{Admission, Policy};

pub use self::arguments::Arguments;
use self::exchange::Proxy;
use self::tenants::Tenants;
use crate::operations::{Operations, drain, listen};
use crate::watch::WatchedFile;

pub async fn run(arguments: Arguments) -> Result<(), BoxError> {
    let (mut operations, tenants) = (Operations::start()?, Arc::new(Tenants::new(&arguments)?));
    let mut file = arguments.policy.as_deref().map(WatchedFile::new);
    let admission = Admission::auto();
    let install = |file: Option<&mut WatchedFile>| {
        let mut policy = Table::try_from(match file {
            Some(file) => crate::load_policy(file.begin_reading())?,
            None => Policy::auto().build()?,
        })?;
        if arguments.observe {
            observe(&mut policy);
        }
        admission.reconfigure(policy.clone().try_into()?)?;
        let named =
            policy.get("tenant").and_then(Value::as_table).into_iter().flat_map(Table::keys);
        tenants.set_named(named.cloned().collect());
        Ok::<_, BoxError>(())
    };
    install(file.as_mut())?;

    let (listener, admin) = (listen(arguments.listen)?, listen(arguments.admin_listen)?);
    println!("proxy for http://{} on http://{}", arguments.upstream, listener.local_addr()?);
    operations.serve(admin, &admission)?;
    let (stop, tasks) = (CancellationToken::new(), TaskTracker::new());
    let proxy = Proxy::new(&arguments, admission.clone(), tenants.clone(), tasks.clone());
    tasks.spawn(server::serve(listener, proxy, arguments.timeout, stop.clone(), tasks.clone()));

    let reload = |is_asked| {
        let Some(file) = &mut file else { return };
        if file.has_changed() || is_asked {
            match install(Some(file)) {
                Ok(()) => tracing::info!("reloaded"),
                Err(error) => tracing::error!(
                    error = error.to_string(),
                    "not reloaded; the running policy stays"
                ),
            }
        }
    };
    operations.until_stopped(reload).await;
    stop.cancel();
    tasks.close();
    drain(arguments.grace, tasks.wait()).await
}

/// An effective policy has each setting written out in every partition.
fn observe(policy: &mut Table) {
    let partitions =
        policy.get_mut("partition").and_then(Value::as_table_mut).into_iter().flatten();
    for partition in partitions.filter_map(|(_, partition)| partition.as_table_mut()) {
        partition.insert("observe".into(), true.into());
    }
    policy.insert("observe".into(), true.into());
}

//! The latency controller before a backend that serves 64 at once, then 16, then 64 again, on a
//! simulated clock. It prints goodput and latency beside tower-acc's, and plots its own.
//!
//! `cargo run --release --example adaptive [PLOT.svg]`

pub mod bench;
pub mod plot;

use std::path::PathBuf;
use std::time::Duration;

use bench::{Bare, Limited, Limiter, Phase, Record, auto, latency_controller, run};
use tower::{BoxError, Layer, ServiceExt};
use tower_acc::{Aimd, Algorithm, ConcurrencyLimitLayer, Gradient2, Vegas};

fn tower_acc<A: Algorithm + Clone + Send + 'static>(algorithm: A, backend: Bare) -> Limited {
    ConcurrencyLimitLayer::new(algorithm).layer(backend).map_err(BoxError::from).boxed_clone()
}

fn print_row(name: &str, records: &[Record]) {
    print!("{name:<36}");
    for record in records {
        let (goodput, latency) =
            (record.goodput(record.settled()), record.latency(record.settled()));
        print!("{:>8.1}% {latency:>5.2}×", 100.0 * goodput);
    }
    println!();
}

fn main() -> Result<(), BoxError> {
    let runtime = |paused| {
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(paused).build()
    };
    let simulate = |limiter: Limiter, phases: &[Phase]| {
        runtime(true).map(|runtime| runtime.block_on(run(limiter, phases, 1)))
    };
    let usual = Phase::USUAL;

    println!("Goodput and latency from {} service times after each step\n", bench::SETTLING);
    println!("{:<36}{:>16}{:>16}{:>16}", "", "64 at once", "16", "64");
    let limiters: [(&str, Limiter); 2] =
        [("auto", auto), ("LatencyController", latency_controller)];
    for (name, limiter) in limiters {
        for (name, phase) in [
            (&*format!("{name}, 20 ms"), usual),
            ("  2 ms", Phase { service: Duration::from_millis(2), ..usual }),
            ("  2 s", Phase { service: Duration::from_secs(2), ..usual }),
            ("  lognormal, sigma 0.5", Phase { spread: 0.5, ..usual }),
            ("  lognormal, sigma 1", Phase { spread: 1.0, ..usual }),
            ("  slower when overloaded", Phase { thrashes: true, ..usual }),
        ] {
            print_row(name, &simulate(limiter, &phase.steps())?);
        }
        let slower = Phase { service: 2 * usual.service, ..usual }.steps();
        let phases = [[usual].as_slice(), &slower].concat();
        print_row("  then 40 ms for good", &simulate(limiter, &phases)?[1..]);
    }

    let records = simulate(latency_controller, &usual.steps())?;
    let file = PathBuf::from(std::env::args_os().nth(1).unwrap_or("adaptive.svg".into()));
    plot::draw(&records, &file)
        .map_err(|error| format!("cannot draw {}: {error}", file.display()))?;

    // tower-acc reads the system's clock, so these run in real time, side by side.
    let rivals: [(&str, Limiter); 3] = [
        ("tower-acc AIMD, 20 ms", |backend| tower_acc(Aimd::default(), backend)),
        ("tower-acc Gradient2, 20 ms", |backend| tower_acc(Gradient2::default(), backend)),
        ("tower-acc Vegas, 20 ms", |backend| tower_acc(Vegas::default(), backend)),
    ];
    eprintln!("(plotted in {}; the rest takes 36 s)", file.display());
    let steps = usual.steps();
    let runs = futures::future::join_all(rivals.map(|(_, limiter)| run(limiter, &steps, 1)));
    for ((name, _), records) in rivals.iter().zip(runtime(false)?.block_on(runs)) {
        print_row(name, &records);
    }
    Ok(())
}

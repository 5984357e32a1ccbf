//! Runs contenders in turn, and prints their medians and ratios.

use std::time::Instant;

/// One measurement: a value, and the allocations for each request if they were counted.
#[derive(Clone, Copy)]
pub struct Sample {
    pub value: f64,
    pub allocations: Option<f64>,
}

impl From<f64> for Sample {
    fn from(value: f64) -> Self {
        Self { value, allocations: None }
    }
}

pub type Row<'a> = (&'a str, Box<dyn FnMut() -> Sample + 'a>);

/// The nanoseconds and this thread's allocations for each of the `requests` that `work` makes.
pub fn per_request(requests: usize, work: impl FnOnce()) -> Sample {
    let start = Instant::now();
    let allocations = allocation_counter::measure(work).count_total as f64;
    Sample {
        value: start.elapsed().as_nanos() as f64 / requests as f64,
        allocations: Some(allocations / requests as f64),
    }
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// Ratios are taken within each round, so that drift in the machine's speed cancels out.
pub fn compare(title: &str, unit: &str, rounds: usize, mut rows: Vec<Row>) {
    if let Ok(word) = std::env::var("ROWS") {
        let first = rows[0].0;
        rows.retain(|(name, _)| *name == first || name.contains(&word));
    }
    let samples: Vec<Vec<Sample>> =
        (0..rounds).map(|_| rows.iter_mut().map(|(_, run)| run()).collect()).collect();
    println!("\n{title}\n  {:36}{unit:>12}{:>10}{:>13}", "", "ratio", "allocations");
    for (row, (name, _)) in rows.iter().enumerate() {
        let value = median(samples.iter().map(|round| round[row].value)).unwrap();
        let ratio = median(samples.iter().map(|round| round[row].value / round[0].value)).unwrap();
        let allocations = median(samples.iter().filter_map(|round| round[row].allocations));
        println!(
            "  {name:36}{value:12.1}{ratio:10.3}{:>13}",
            allocations.map_or(String::new(), |count| format!("{count:.2}"))
        );
    }
}

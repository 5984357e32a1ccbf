//! The allocation that the scheduler is judged against, computed without any of its rules.

#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub weight: f64,
    pub demand: f64,
}

/// The weighted max-min allocation: everyone gets their demand, or the same amount per weight.
pub fn max_min(supply: f64, claims: &[Claim]) -> Vec<f64> {
    let at = |level: f64| claims.iter().map(move |claim| claim.demand.min(level * claim.weight));
    let (mut low, mut high) = (0.0, 1e9);
    for _ in 0..200 {
        let middle = f64::midpoint(low, high);
        *(if at(middle).sum::<f64>() < supply { &mut low } else { &mut high }) = middle;
    }
    at(low).collect()
}

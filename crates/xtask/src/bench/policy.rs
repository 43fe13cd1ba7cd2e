//! Balancing by load against balancing by count, on seeded loads. No process runs, so every run gives the same figures.

use anyhow::Result;
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::SliceRandom};
use shardwright_placement::{
    Change, Config, Group, Name, Window,
    load::{Balance, ROUNDS},
    plan,
};

const SEEDS: u64 = 20;
const GROUPS: usize = 10;
const SHARDS: usize = 256;
/// Loads are measured from this round on, when the first imbalance has been dealt with.
const SETTLING_ROUNDS: usize = 4 * ROUNDS;
const ALL_ROUNDS: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    /// Zipf's law, with exponent 0.8, in a random order.
    Skewed,
    /// The same, and each shard's load takes a random walk of up to 3% in each round.
    Drifting,
    /// The same skew, and each report is off by up to 30%.
    SkewedAndNoisy,
    /// Even loads, and each report is off by up to 50%.
    Noisy,
    /// Even loads. In one round of four, some shard starts to have 30 times its load, for 1 to 6 rounds.
    Bursty,
}

#[derive(Default)]
struct Figures {
    /// The busiest group against the bound, summed over the measured rounds.
    by_count: f64,
    by_load: f64,
    moved: f64,
    /// What the groups had above the bound at the start. No policy reaches the bound by moving less.
    least: f64,
    moves: usize,
}

fn sums(config: &Config, loads: &[u32]) -> Vec<f64> {
    Balance::new(config, loads, |_| false).groups().iter().map(|group| group.load as f64).collect()
}

fn bound(loads: &[u32]) -> f64 {
    let total: f64 = loads.iter().map(|&load| f64::from(load)).sum();
    (total / GROUPS as f64).max(loads.iter().copied().max().unwrap_or(0).into())
}

fn play(shape: Shape, seed: u64) -> Result<Figures> {
    let mut rng = SmallRng::seed_from_u64(seed);
    let join = |number| Ok(Change::Join(Name::new(&format!("g{number}"))?, Group::default()));
    let counted =
        plan(&Config::empty(SHARDS as u32), &(0..GROUPS).map(join).collect::<Result<Vec<_>>>()?)?.config;
    let exponent = if matches!(shape, Shape::Noisy | Shape::Bursty) { 0.0 } else { 0.8 };
    let mut truth: Vec<f64> = (1..=SHARDS).map(|rank| 100_000.0 / (rank as f64).powf(exponent)).collect();
    truth.shuffle(&mut rng);
    let whole = |loads: &[f64]| loads.iter().map(|&load| load as u32).collect::<Vec<_>>();
    let start = whole(&truth);
    let least = sums(&counted, &start).iter().map(|load| (load - bound(&start)).max(0.0)).sum();

    let (mut config, mut window, mut figures) =
        (counted.clone(), Window::default(), Figures { least, ..Figures::default() });
    let mut bursts = [0; SHARDS];
    for round in 0..ALL_ROUNDS {
        if shape == Shape::Drifting {
            truth.iter_mut().for_each(|load| *load *= rng.random_range(-0.03..0.03_f64).exp());
        }
        if shape == Shape::Bursty && rng.random_ratio(1, 4) {
            bursts[rng.random_range(0..SHARDS)] = round + rng.random_range(1..=6);
        }
        for (shard, load) in truth.iter().enumerate() {
            let factor = match shape {
                Shape::SkewedAndNoisy => rng.random_range(0.7..1.3),
                Shape::Noisy => rng.random_range(0.5..1.5),
                _ if round < bursts[shard] => 30.0,
                _ => 1.0,
            };
            window.report(shard as u32, (load * factor) as u32);
        }
        window.end_round();
        if let Some(decision) = window.decide(&config, 0, |_| false) {
            window.note_moves(decision.moves.len());
            figures.moves += decision.moves.len();
            figures.moved += decision.moves.iter().map(|&(shard, _)| truth[shard as usize]).sum::<f64>();
            let moves =
                decision.moves.into_iter().map(|(shard, group)| Change::Move { shard, group, pin: false });
            config = plan(&config, &moves.collect::<Vec<_>>())?.config;
        }
        if round >= SETTLING_ROUNDS {
            let loads = whole(&truth);
            let peak = |config| sums(config, &loads).into_iter().fold(0.0, f64::max) / bound(&loads);
            figures.by_count += peak(&counted) / (ALL_ROUNDS - SETTLING_ROUNDS) as f64;
            figures.by_load += peak(&config) / (ALL_ROUNDS - SETTLING_ROUNDS) as f64;
        }
    }
    Ok(figures)
}

pub fn run() -> Result<()> {
    println!(
        "The busiest group against the bound; {SHARDS} shards, {GROUPS} groups, {ALL_ROUNDS} rounds, {SEEDS} seeds"
    );
    for shape in [Shape::Skewed, Shape::SkewedAndNoisy, Shape::Drifting, Shape::Noisy, Shape::Bursty] {
        let runs = (0..SEEDS).map(|seed| play(shape, seed)).collect::<Result<Vec<_>>>()?;
        let describe = |figure: fn(&Figures) -> f64| {
            let (sum, worst) =
                runs.iter().map(figure).fold((0.0, 0.0), |(sum, worst), it| (sum + it, it.max(worst)));
            format!("{:.2}x (worst seed {worst:.2}x)", sum / SEEDS as f64)
        };
        println!(
            "  {shape:?}: by count {}, by load {}",
            describe(|it| it.by_count),
            describe(|it| it.by_load)
        );
        println!("    moves in all seeds: {}", runs.iter().map(|it| it.moves).sum::<usize>());
        if matches!(shape, Shape::Skewed | Shape::SkewedAndNoisy) {
            println!(
                "    load moved, against the least that would do: {}",
                describe(|it| it.moved / it.least)
            );
        }
    }
    Ok(())
}

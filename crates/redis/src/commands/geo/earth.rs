//! Points and areas on the globe. A point's score has 26 bits of each coordinate, interleaved, so a cell of the grid is
//! a range of scores.

use std::{collections::BTreeSet, f64::consts::PI, ops::Range};

/// In metres. It is the value that Redis uses.
const RADIUS: f64 = 6_372_797.560_856;
/// The poles are left out, as on a web map.
pub const MAX_LATITUDE: f64 = 85.051_128_78;
const BITS: u32 = 26;
const CELLS: f64 = (1 << BITS) as f64;

/// In degrees.
#[derive(Clone, Copy)]
pub struct Point {
    pub longitude: f64,
    pub latitude: f64,
}

/// Lengths are in metres.
pub enum Shape {
    Circle(f64),
    Box { width: f64, height: f64 },
    Polygon(Vec<Point>),
}

fn radians(degrees: f64) -> f64 {
    degrees * (PI / 180.0)
}

/// The cell that a coordinate is in, where `limit` is the largest that it can be.
fn cell(degrees: f64, limit: f64) -> i64 {
    ((degrees + limit) / (2.0 * limit) * CELLS).floor() as i64
}

fn interleave(x: i64, y: i64) -> u64 {
    (0..=BITS).map(|bit| ((x as u64 >> bit & 1) << 1 | y as u64 >> bit & 1) << (2 * bit)).sum()
}

impl Point {
    pub fn score(self) -> u64 {
        interleave(cell(self.longitude, 180.0), cell(self.latitude, MAX_LATITUDE))
    }

    /// The middle of its cell.
    pub fn of_score(score: f64) -> Self {
        let middle = |first: u32, limit: f64| {
            let cell: u64 = (0..32).map(|bit| (score as u64 >> (2 * bit + first) & 1) << bit).sum();
            let edge = |cell: u64| -limit + cell as f64 / CELLS * (2.0 * limit);
            ((edge(cell) + edge(cell + 1)) / 2.0).clamp(-limit, limit)
        };
        Self { longitude: middle(1, 180.0), latitude: middle(0, MAX_LATITUDE) }
    }

    /// The standard form, whose latitudes reach the poles. There are no bits for its last digit.
    pub fn geohash(self) -> String {
        let bits = interleave(cell(self.longitude, 180.0), cell(self.latitude, 90.0));
        let digit = |place: u64| {
            char::from(b"0123456789bcdefghjkmnpqrstuvwxyz"[(bits >> (52 - 5 * place) & 31) as usize])
        };
        (1..=10).map(digit).chain(['0']).collect()
    }

    /// By the haversine formula.
    pub fn distance(self, other: Self) -> f64 {
        let (ours, theirs) = (radians(self.latitude), radians(other.latitude));
        let across = ((radians(other.longitude) - radians(self.longitude)) / 2.0).sin();
        if across == 0.0 {
            return RADIUS * (theirs - ours).abs();
        }
        let along = ((theirs - ours) / 2.0).sin();
        2.0 * RADIUS * (along * along + ours.cos() * theirs.cos() * across * across).sqrt().asin()
    }

    /// Where the mean of the points' directions from the globe's centre meets its surface.
    pub fn middle_of(points: &[Self]) -> Self {
        let [x, y, z] = points.iter().fold([0.0; 3], |[x, y, z], point| {
            let (longitude, latitude) = (radians(point.longitude), radians(point.latitude));
            [x + latitude.cos() * longitude.cos(), y + latitude.cos() * longitude.sin(), z + latitude.sin()]
        });
        Self { longitude: y.atan2(x).to_degrees(), latitude: z.atan2(x.hypot(y)).to_degrees() }
    }
}

impl Shape {
    pub fn contains(&self, centre: Point, point: Point) -> bool {
        match self {
            Self::Circle(radius) => centre.distance(point) <= *radius,
            Self::Box { width, height } => {
                let abreast = Point { longitude: centre.longitude, ..point };
                abreast.distance(centre) <= height / 2.0 && abreast.distance(point) <= width / 2.0
            }
            // A line from a point inside crosses an odd number of edges.
            Self::Polygon(corners) => {
                let crosses = |(a, b): &(&Point, &Point)| {
                    let share = (point.latitude - a.latitude) / (b.latitude - a.latitude);
                    (a.latitude > point.latitude) != (b.latitude > point.latitude)
                        && point.longitude < a.longitude + share * (b.longitude - a.longitude)
                };
                corners.iter().zip(corners.iter().cycle().skip(1)).filter(crosses).count() % 2 == 1
            }
        }
    }

    /// How many degrees of longitude and of latitude it can reach from its centre.
    fn reach(&self, centre: Point) -> (f64, f64) {
        let (across, along) = match self {
            Self::Circle(radius) => (*radius, *radius),
            Self::Box { width, height } => (width / 2.0, height / 2.0),
            Self::Polygon(corners) => {
                let furthest = |of: fn(&Point) -> f64| {
                    corners.iter().map(|it| (of(it) - of(&centre)).abs()).fold(0.0, f64::max)
                };
                return (furthest(|it| it.longitude), furthest(|it| it.latitude));
            }
        };
        let latitudes = (along / RADIUS).to_degrees().min(180.0);
        let narrowest = radians((centre.latitude.abs() + latitudes).min(MAX_LATITUDE)).cos();
        let sine = (across / RADIUS / 2.0).min(PI / 2.0).sin() / narrowest;
        (2.0 * sine.min(1.0).asin().to_degrees(), latitudes)
    }

    /// A few ranges of scores that cover it.
    pub fn ranges(&self, centre: Point) -> impl Iterator<Item = Range<u64>> {
        let (across, along) = self.reach(centre);
        let [west, east] = [-across, across].map(|it| cell(centre.longitude + it, 180.0));
        let [south, north] = [-along, along].map(|it| cell(centre.latitude + it, MAX_LATITUDE));
        // One more cell on each side makes up for rounding. A point at the very limit has a cell of its own, past the last.
        let (west, east, south, north) = (west - 1, east + 1, (south - 1).max(0), (north + 1).min(1 << BITS));
        let shift = (0..BITS).find(|shift| (east - west).max(north - south) >> shift < 3).unwrap_or(BITS);
        let columns = (west >> shift..=east >> shift).map(|x| x.rem_euclid(1 << (BITS - shift)));
        let columns = columns.flat_map(|x| [x, if x == 0 { 1 << (BITS - shift) } else { x }]);
        let cells: BTreeSet<_> =
            columns.flat_map(|x| (south >> shift..=north >> shift).map(move |y| interleave(x, y))).collect();
        cells.into_iter().map(move |cell| cell << (2 * shift)..(cell + 1) << (2 * shift))
    }
}

#[test]
fn the_ranges_cover_every_point_inside_once() {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    let (mut rng, mut inside) = (SmallRng::seed_from_u64(1), 0);
    for _ in 0..3000 {
        let size = 10f64.powf(rng.random_range(0.0..7.5));
        let shape =
            if rng.random() { Shape::Circle(size) } else { Shape::Box { width: size, height: size / 3.0 } };
        let mut near = |to: Point, degrees: f64| Point {
            longitude: (to.longitude + rng.random_range(-degrees..degrees) + 180.0).rem_euclid(360.0) - 180.0,
            latitude: (to.latitude + rng.random_range(-degrees..degrees)).clamp(-MAX_LATITUDE, MAX_LATITUDE),
        };
        let centre = near(Point { longitude: 180.0, latitude: 0.0 }, 90.0);
        let ranges: Vec<_> = shape.ranges(centre).collect();
        for score in (0..20).map(|_| near(centre, size / 30_000.0).score()) {
            if shape.contains(centre, Point::of_score(score as f64)) {
                assert_eq!(ranges.iter().filter(|range| range.contains(&score)).count(), 1);
                inside += 1;
            }
        }
    }
    assert!(inside > 3000, "{inside}");
}

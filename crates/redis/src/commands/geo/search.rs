//! Finding the members in an area: GEOSEARCH, GEOSEARCHSTORE, and the older GEORADIUS commands.

use bytes::Bytes;

use super::{
    coordinates, distance,
    earth::{Point, Shape},
    point, unit,
};
use crate::{
    commands::{
        args::{SYNTAX, at_least, excerpt, integer, word},
        sorted_sets::ranges,
    },
    data::{Keyspace, Result, refuse},
    limits::ARGUMENT_OVERHEAD_BYTES,
    pb::Tree,
    resp::{Reply, double},
};

#[derive(Default)]
struct Search<'a> {
    centre: Option<Point>,
    /// With the metres in its unit.
    shape: Option<(Shape, f64)>,
    with_distance: bool,
    with_score: bool,
    with_coordinates: bool,
    is_descending: Option<bool>,
    count: Option<usize>,
    /// Any `count` will do, and not only the nearest.
    takes_any: bool,
    destination: Option<&'a Bytes>,
    stores_distance: bool,
}

struct Found {
    member: Bytes,
    score: f64,
    distance: f64,
}

fn length(arg: &[u8], name: &str) -> Result<f64> {
    double::parse(arg).map_or_else(|| refuse(format!("ERR need numeric {name}")), Ok)
}

fn circle(radius: &[u8], unit_name: &[u8]) -> Result<(Shape, f64)> {
    match length(radius, "radius")? {
        ..0.0 => refuse("ERR radius cannot be negative"),
        radius => unit(unit_name).map(|unit| (Shape::Circle(radius * unit), unit)),
    }
}

/// In a key that does not exist, any place will do.
fn place_of(space: &Keyspace<'_>, set: &Tree, member: &[u8]) -> Result<Point> {
    match space.score(set, member)? {
        None if set.len > 0 => refuse(format!("ERR member {} does not exist", excerpt(member, 1024))),
        score => Ok(Point::of_score(score.unwrap_or(0.0))),
    }
}

/// GEORADIUS, GEORADIUSBYMEMBER, and the forms of those that cannot store.
pub fn georadius<const BY_MEMBER: bool, const MAY_STORE: bool>(
    space: &mut Keyspace<'_>,
    args: &[Bytes],
) -> Result<Reply> {
    let set = space.entry(&args[1])?.sorted_set()?;
    let centre = if BY_MEMBER { place_of(space, &set, &args[2])? } else { point(&args[2], &args[3])? };
    let (area, mut options) = args[4 - usize::from(BY_MEMBER)..].split_at(2);
    let shape =
        if BY_MEMBER && set.len == 0 { (Shape::Circle(0.0), 1.0) } else { circle(&area[0], &area[1])? };
    let mut search = Search { centre: Some(centre), shape: Some(shape), ..Default::default() };
    while let [option, rest @ ..] = options {
        options = match (word(option).as_str(), rest) {
            (name @ ("store" | "storedist"), [key, rest @ ..]) if MAY_STORE => {
                (search.destination, search.stores_distance) = (Some(key), name == "storedist");
                rest
            }
            (name, _) => search.common_option(name, rest)?,
        };
    }
    search.check_store("STORE option in GEORADIUS")?;
    search.run(space, &set)
}

pub fn geosearch<const STORES: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let set = space.entry(&args[1 + usize::from(STORES)])?.sorted_set()?;
    let mut search = Search { destination: STORES.then_some(&args[1]), ..Default::default() };
    // An option may be repeated, but not contradicted.
    let (mut options, mut from, mut by) = (&args[2 + usize::from(STORES)..], None, None);
    let once =
        |chosen: &mut Option<String>, name: &str| *chosen.get_or_insert_with(|| name.to_owned()) == name;
    while let [option, rest @ ..] = options {
        options = match (word(option).as_str(), rest) {
            (name @ "frommember", [member, rest @ ..]) if once(&mut from, name) => {
                search.centre = Some(place_of(space, &set, member)?);
                rest
            }
            (name @ "fromlonlat", [longitude, latitude, rest @ ..]) if once(&mut from, name) => {
                search.centre = Some(point(longitude, latitude)?);
                rest
            }
            (name @ "byradius", [radius, unit, rest @ ..]) if once(&mut by, name) => {
                search.shape = Some(circle(radius, unit)?);
                rest
            }
            (name @ "bybox", [width, height, unit_name, rest @ ..]) if once(&mut by, name) => {
                let (width, height) = (length(width, "width")?, length(height, "height")?);
                if width < 0.0 || height < 0.0 {
                    return refuse("ERR height or width cannot be negative");
                }
                let unit = unit(unit_name)?;
                search.shape = Some((Shape::Box { width: width * unit, height: height * unit }, unit));
                rest
            }
            (name @ "bypolygon", [count, rest @ ..]) if once(&mut by, name) && once(&mut from, name) => {
                const TOO_FEW: &str = "ERR GEOSEARCH BYPOLYGON must have at least 3 vertices";
                let count = (at_least(count, 3, TOO_FEW)? as usize).saturating_mul(2);
                let (corners, rest) = rest.split_at_checked(count).ok_or(TOO_FEW)?;
                let corners =
                    corners.chunks(2).map(|it| point(&it[0], &it[1])).collect::<Result<Vec<_>>>()?;
                search.centre = Some(Point::middle_of(&corners));
                search.shape = Some((Shape::Polygon(corners), 1.0));
                rest
            }
            ("storedist", _) if STORES => {
                search.stores_distance = true;
                rest
            }
            (name, _) => search.common_option(name, rest)?,
        };
    }
    search.check_store("GEOSEARCHSTORE")?;
    let lacking = match (from, by) {
        (None, _) => "FROMMEMBER or FROMLONLAT",
        (_, None) => "BYRADIUS, BYBOX and BYPOLYGON",
        _ => return search.run(space, &set),
    };
    refuse(format!("ERR exactly one of {lacking} can be specified for {}", excerpt(&args[0], 32)))
}

impl Search<'_> {
    /// Gives the arguments that follow it.
    fn common_option<'a>(&mut self, name: &str, rest: &'a [Bytes]) -> Result<&'a [Bytes]> {
        match (name, rest) {
            ("withdist", _) => self.with_distance = true,
            ("withhash", _) => self.with_score = true,
            ("withcoord", _) => self.with_coordinates = true,
            ("any", _) => self.takes_any = true,
            ("asc" | "desc", _) => self.is_descending = Some(name == "desc"),
            ("count", [count, rest @ ..]) => {
                let count = usize::try_from(integer(count)?).ok().filter(|&count| count > 0);
                self.count = Some(count.ok_or("ERR COUNT must be > 0")?);
                return Ok(rest);
            }
            _ => return refuse(SYNTAX),
        }
        Ok(rest)
    }

    fn has_details(&self) -> bool {
        self.with_distance || self.with_score || self.with_coordinates
    }

    fn check_store(&self, what: &str) -> Result<()> {
        if self.destination.is_some() && self.has_details() {
            return refuse(format!(
                "ERR {what} is not compatible with WITHDIST, WITHHASH and WITHCOORD options"
            ));
        }
        Ok(())
    }

    fn find(&self, space: &mut Keyspace<'_>, set: &Tree) -> Result<Vec<Found>> {
        let (Some(centre), Some((shape, unit))) = (self.centre, &self.shape) else { return refuse(SYNTAX) };
        let (most, mut found) = (self.count.filter(|_| self.takes_any).unwrap_or(usize::MAX), Vec::new());
        let work = if let Shape::Polygon(corners) = shape { corners.len() as u64 >> 8 } else { 0 };
        for scores in shape.ranges(centre) {
            let [start, end] =
                [scores.start, scores.end].map(|it| space.rank_of_score(set, it as f64, false));
            let mut bytes = 0;
            space.walk(set, start?..end?, false, |item| {
                let (member, score) = item.scored();
                let point = Point::of_score(score);
                if found.len() < most && shape.contains(centre, point) {
                    bytes += member.len() + 2 * ARGUMENT_OVERHEAD_BYTES;
                    found.push(Found { member, score, distance: centre.distance(point) / unit });
                }
                found.len() < most && bytes <= space.reply_room && space.spend(work).is_ok()
            })?;
            space.spend(0)?;
            space.count_reply_bytes(bytes as u64)?;
        }
        Ok(found)
    }

    fn run(self, space: &mut Keyspace<'_>, set: &Tree) -> Result<Reply> {
        if self.takes_any && self.count.is_none() {
            return refuse("ERR the ANY argument requires COUNT argument");
        }
        let mut found = self.find(space, set)?;
        match self.is_descending.or(self.count.filter(|_| !self.takes_any).map(|_| false)) {
            Some(true) => found.sort_by(|a, b| b.distance.total_cmp(&a.distance)),
            Some(false) => found.sort_by(|a, b| a.distance.total_cmp(&b.distance)),
            None => {}
        }
        found.truncate(self.count.unwrap_or(usize::MAX));
        let Some(key) = self.destination else {
            return Ok(Reply::array(found.into_iter().map(|it| self.describe(it))));
        };
        let scored = |it: Found| (it.member, if self.stores_distance { it.distance } else { it.score });
        ranges::store(space, key, found.into_iter().map(scored).collect())
    }

    fn describe(&self, found: Found) -> Reply {
        if !self.has_details() {
            return found.member.into();
        }
        let details = [
            Some(found.member.into()),
            self.with_distance.then(|| distance(found.distance)),
            self.with_score.then(|| (found.score as u64).into()),
            self.with_coordinates.then(|| coordinates(Point::of_score(found.score))),
        ];
        Reply::array(details.into_iter().flatten())
    }
}

//! A cluster's feature level, which decides what may be logged, stored and sent.

use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Level(u32);

impl Level {
    /// Release 0.1.
    pub const ONE: Self = Self(1);
    /// Release 0.2.
    pub const TWO: Self = Self(2);
    /// Release 0.3.
    pub const THREE: Self = Self(3);
    /// The highest that this binary knows.
    pub const LATEST: Self = Self::THREE;

    /// Takes a level's number, or a protobuf field in which 0 stands for level 1.
    pub fn new(number: u32) -> Self {
        Self(number.max(1))
    }

    pub fn number(self) -> u32 {
        self.0
    }

    /// The level as a protobuf field. Level 1 gives 0, as stored data of that level has it.
    pub fn to_field(self) -> u32 {
        if self == Self::ONE { 0 } else { self.0 }
    }
}

impl Default for Level {
    fn default() -> Self {
        Self::ONE
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

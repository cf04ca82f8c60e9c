//! How a `dev` fleet's folder is known, also to the commands that find it or leave it out.

use std::path::Path;

pub const DEFAULT: &str = ".tidewall";
pub const LAYOUT_FILE: &str = "dev-fleet.json";

pub fn is_fleet_dir(dir: &Path) -> bool {
    dir.join(LAYOUT_FILE).exists()
}

//! The arithmetic of teams, against the inline functions of NCCL's own headers.

use std::process::Command;

use nccl::sys::cache;
use nccl::{Team, Version};

type Ranks = Vec<Option<usize>>;

/// A line of `teams.cpp`.
type Line = ([i32; 3], [i32; 3], Ranks, Ranks, Vec<usize>);

fn team(fields: [i32; 3]) -> Team {
    // SAFETY: a team has the layout of `ncclTeam`, which is these three numbers.
    unsafe { std::mem::transmute(fields) }
}

fn header_says(version: Version) -> Vec<Line> {
    let nccl = (cache::CUDA_MAJORS.iter())
        .filter_map(|&major| cache::nccl_dir(version, major))
        .find(|folder| folder.exists())
        .expect("`cargo xtask test` fetches the headers");
    let cuda = cache::cuda_dir().unwrap().join("include");
    let scratch = tempfile::tempdir().unwrap();
    let program = scratch.path().join("teams");
    let mut compiler = Command::new("g++");
    let source = scratch.path().join("teams.cpp");
    std::fs::write(&source, include_str!("teams.cpp")).unwrap();
    compiler
        .arg("-std=c++17")
        .arg(source)
        .arg("-o")
        .arg(&program);
    for folder in [nccl.join("include"), cuda.join("cccl"), cuda] {
        compiler.arg("-isystem").arg(folder);
    }
    assert!(compiler.status().unwrap().success());

    let printed = Command::new(program).output().unwrap().stdout;
    serde_json::Deserializer::from_slice(&printed)
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

fn translate(to: Team, from: Team) -> Ranks {
    (0..from.size())
        .map(|rank| to.rank_of(from, rank))
        .collect()
}

#[test]
fn teams_agree_with_the_headers() {
    for version in [Version::MINIMUM, Version::new(2, 32, 7)] {
        let lines = header_says(version);
        assert!(lines.len() > 1000);
        for (index, (parent, factor, in_parent, in_factor, rest)) in lines.into_iter().enumerate() {
            let (parent, factor) = (team(parent), team(factor));
            // Inner and outer factors take turns.
            let ours = match index % 2 {
                0 => parent.inner_factor(factor.size()),
                _ => parent.outer_factor(parent.size() / factor.size()),
            };
            assert_eq!(ours.unwrap(), factor);
            assert_eq!(translate(parent, factor), in_parent);
            assert_eq!(translate(factor, parent), in_factor);
            for (rank, place) in in_factor.iter().enumerate() {
                assert_eq!(factor.contains(parent, rank), place.is_some());
            }
            assert_eq!(parent.difference(factor).collect::<Vec<_>>(), rest);
        }
    }
}

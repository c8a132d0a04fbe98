//! Averaging gradients that are given by hand.

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Var};
use nccl_candle::{DataParallel, TensorComm};

use crate::{all, expect, mine, pattern, refused, total};

crate::cases! {
    many_parameters_in_any_order_are_averaged: Memory,
    missing_gradients_count_as_zero: Memory,
    shared_storage_is_averaged_once: Memory,
    different_models_are_refused: Memory,
}

fn variable(comm: &TensorComm, len: usize) -> Result<Var> {
    Ok(Var::from_tensor(&mine(comm, len)?)?)
}

fn many_parameters_in_any_order_are_averaged(comm: &TensorComm) -> Result<()> {
    // More than one launch takes, of two types, and equal in shape so that a mix-up would go through.
    let values = |rank, index: usize| {
        pattern(rank + index, 5).to_dtype([DType::F32, DType::F64][usize::from(index % 9 == 4)])
    };
    let upload = |index| values(comm.rank(), index)?.to_device(comm.device());
    let variables = (0..300).map(|index| Var::from_tensor(&upload(index)?));
    let variables = variables.collect::<candle_core::Result<Vec<_>>>()?;
    let name = |(index, variable): (usize, &Var)| (format!("p{index}"), variable.clone());
    let mut named: Vec<_> = variables.iter().enumerate().map(name).collect();
    fastrand::Rng::with_seed(comm.rank() as u64).shuffle(&mut named);
    let replicas = DataParallel::new(comm, named)?;

    let mut gradients = GradStore::default();
    for (index, variable) in variables.iter().enumerate() {
        gradients.insert(variable, upload(index)?);
    }
    replicas.average(&mut gradients)?;
    for (index, variable) in variables.iter().enumerate() {
        expect(comm, variable, &values(0, index)?)?;
        let each = (0..comm.size()).map(|rank| values(rank, index));
        let mean = (total(&each.collect::<candle_core::Result<Vec<_>>>()?)? / comm.size() as f64)?;
        expect(comm, gradients.get(variable).unwrap(), &mean)?;
    }
    Ok(())
}

fn missing_gradients_count_as_zero(comm: &TensorComm) -> Result<()> {
    let (rare, unused) = (variable(comm, 6)?, variable(comm, 6)?);
    let replicas = DataParallel::new(comm, [("rare", rare.clone()), ("unused", unused.clone())])?;
    let (mut gradients, last) = (GradStore::default(), comm.size() - 1);
    replicas.average(&mut gradients)?;
    assert_eq!(gradients.get_ids().count(), 0);
    if comm.rank() == last {
        gradients.insert(&rare, mine(comm, 6)?);
    }
    replicas.average(&mut gradients)?;
    assert!(gradients.get(&unused).is_none());
    expect(
        comm,
        gradients.get(&rare).unwrap(),
        &(pattern(last, 6) / comm.size() as f64)?,
    )
}

fn shared_storage_is_averaged_once(comm: &TensorComm) -> Result<()> {
    let [tied, same, overlapping] = [4; 3].map(|len| variable(comm, len).unwrap());
    let named = [
        ("a", &tied),
        ("b", &same),
        ("c", &overlapping),
        ("d", &tied),
    ];
    let replicas = DataParallel::new(comm, named.map(|(name, variable)| (name, variable.clone())))?;
    let (shared, mut gradients) = (mine(comm, 7)?, GradStore::default());
    let starts = [(&tied, 1), (&same, 1), (&overlapping, 3)];
    for (variable, start) in starts {
        gradients.insert(variable, shared.narrow(0, start, 4)?);
    }
    replicas.average(&mut gradients)?;
    let mean = (total(&all(comm, 7))? / comm.size() as f64)?;
    for (variable, start) in starts {
        expect(
            comm,
            gradients.get(variable).unwrap(),
            &mean.narrow(0, start, 4)?,
        )?;
    }
    expect(comm, &shared, &pattern(comm.rank(), 7))
}

fn different_models_are_refused(comm: &TensorComm) -> Result<()> {
    let (short, long) = (variable(comm, 2)?, variable(comm, 3)?);
    let new = |named: &[(&str, &Var)]| {
        DataParallel::new(
            comm,
            named
                .iter()
                .map(|&(name, variable)| (name, variable.clone())),
        )
    };
    refused(
        new(&[("w", &short), ("w", &long)]),
        "two parameters are named `w`",
    );

    let models = [new(&[("w", &short)])?, new(&[("v", &short)])?];
    let mut gradients = GradStore::default();
    gradients.insert(&short, mine(comm, 3)?);
    refused(
        models[0].average(&mut gradients),
        "`w` ([2] x f32) is [3] x f32",
    );
    if comm.size() == 1 {
        return Ok(());
    }
    let odd = usize::from(comm.rank() == 1);
    refused(
        models[odd].average(&mut GradStore::default()),
        "not averaging",
    );
    refused(
        new(&[("w", [&short, &long][odd])]),
        "rank 0 has `w` ([2] x f32) where rank 1 has `w` ([3] x f32)",
    );
    refused(
        new(&[("v", &short), ("w", &long)][..=odd]),
        "rank 0 has no more where rank 1 has `w`",
    );
    Ok(())
}

struct Model;
let (mut comm, mut model): (Comm, Model) = given();
let train: fn(&Comm, &mut Model) -> Result<f64> = given();

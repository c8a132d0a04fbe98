struct Model;
let (mut comm, mut model, old): (Comm, Model, Option<Comm>) = given();
let catch_up: fn(&Comm, &mut Model) -> Result<()> = given();
let (id, rank, size): (UniqueId, usize, usize) = given();

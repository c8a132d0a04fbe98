let comm: Comm = given();
let fast: Fast = given();

let comm: Comm = given();

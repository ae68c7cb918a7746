<mujoco model="cartpole">
  <option timestep="0.01"/>
  <default>
    <geom contype="0" conaffinity="0"/>
  </default>
  <worldbody>
    <light pos="0 -2 4" dir="0 0.4 -1" directional="true"/>
    <camera name="side" pos="0 -5 1.3" xyaxes="1 0 0 0 0.1 1"/>
    <geom name="floor" type="plane" size="4 2 0.1" rgba="0.82 0.84 0.87 1"/>
    <geom name="rail" type="capsule" fromto="-2.4 0 0.5 2.4 0 0.5" size="0.02" rgba="0.35 0.38 0.42 1"/>
    <body name="cart" pos="0 0 0.5">
      <joint name="slide" type="slide" axis="1 0 0" damping="0.1"/>
      <geom name="cart" type="box" size="0.2 0.12 0.08" mass="1" rgba="0.15 0.4 0.75 1"/>
      <body name="pole">
        <joint name="hinge" type="hinge" axis="0 1 0"/>
        <geom name="pole" type="capsule" fromto="0 0 0 0 0 1" size="0.035" mass="0.2" rgba="0.9 0.5 0.15 1"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="push" joint="slide" gear="10" ctrlrange="-1 1"/>
  </actuator>
</mujoco>

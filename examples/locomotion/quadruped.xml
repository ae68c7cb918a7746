<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.01" integrator="implicitfast"/>
  <statistic extent="1.5"/>
  <visual>
    <headlight ambient="0.45 0.45 0.45" diffuse="0.3 0.3 0.3" specular="0 0 0"/>
  </visual>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.62 0.76 0.92" rgb2="1 1 1" width="32" height="192"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.78 0.8 0.83" rgb2="0.66 0.69 0.73" width="128" height="128"/>
    <material name="tiles" texture="tiles" texrepeat="2 2" texuniform="true"/>
  </asset>
  <default>
    <!-- Only the feet and the trunk collide, and only with the floor. -->
    <geom contype="0" conaffinity="0" friction="0.8" rgba="0.25 0.27 0.31 1"/>
    <joint axis="0 1 0" armature="0.02" damping="0.1"/>
    <position kp="60" kv="1.5" ctrlrange="-0.9 0.9" forcerange="-16 16"/>
    <default class="roll">
      <joint axis="1 0 0" range="-0.8 0.8"/>
    </default>
    <default class="hip">
      <joint range="-1.2 1.2"/>
    </default>
    <default class="knee">
      <joint range="-1.3 1.1"/>
    </default>
    <default class="motor">
      <geom type="cylinder" size="0.042 0.028" zaxis="0 1 0" mass="0.4"/>
    </default>
    <default class="thigh">
      <geom type="capsule" fromto="0 0 0 -0.12 0 -0.15" size="0.023" mass="0.3" rgba="0.93 0.94 0.96 1"/>
    </default>
    <default class="shin">
      <geom type="capsule" fromto="0 0 0 0.12 0 -0.15" size="0.013" mass="0.15"/>
    </default>
    <default class="foot">
      <geom type="sphere" pos="0.12 0 -0.15" size="0.024" mass="0.05" contype="1" rgba="0.9 0.5 0.15 1"/>
    </default>
  </default>
  <worldbody>
    <light pos="0 -2 4" dir="0.2 0.4 -1" directional="true" diffuse="0.45 0.45 0.45"/>
    <geom name="floor" type="plane" size="0 0 0.5" material="tiles" rgba="1 1 1 1" conaffinity="1"/>
    <!-- With every joint at 0, the robot stands with its knees bent. It faces along x. -->
    <body name="trunk" pos="0 0 0.345">
      <freejoint name="trunk"/>
      <camera name="chase" mode="track" pos="0.75 -1.2 0.45" xyaxes="0.848 0.53 0 -0.19 0.3 0.935"/>
      <geom name="trunk" type="box" size="0.23 0.085 0.05" mass="6" contype="1" rgba="0.15 0.4 0.75 1"/>
      <geom name="head" type="box" pos="0.26 0 0.04" size="0.055 0.06 0.04" mass="0.4" rgba="0.93 0.94 0.96 1"/>
      <geom name="visor" type="box" pos="0.3 0 0.05" size="0.018 0.062 0.014" mass="0"/>
      <body name="front left thigh" pos="0.19 0.115 -0.02">
        <joint name="front left roll" class="roll"/>
        <joint name="front left hip" class="hip"/>
        <geom class="motor"/>
        <geom class="thigh"/>
        <body name="front left shin" pos="-0.12 0 -0.15">
          <joint name="front left knee" class="knee"/>
          <geom class="shin"/>
          <geom name="front left foot" class="foot"/>
        </body>
      </body>
      <body name="front right thigh" pos="0.19 -0.115 -0.02">
        <joint name="front right roll" class="roll"/>
        <joint name="front right hip" class="hip"/>
        <geom class="motor"/>
        <geom class="thigh"/>
        <body name="front right shin" pos="-0.12 0 -0.15">
          <joint name="front right knee" class="knee"/>
          <geom class="shin"/>
          <geom name="front right foot" class="foot"/>
        </body>
      </body>
      <body name="rear left thigh" pos="-0.19 0.115 -0.02">
        <joint name="rear left roll" class="roll"/>
        <joint name="rear left hip" class="hip"/>
        <geom class="motor"/>
        <geom class="thigh"/>
        <body name="rear left shin" pos="-0.12 0 -0.15">
          <joint name="rear left knee" class="knee"/>
          <geom class="shin"/>
          <geom name="rear left foot" class="foot"/>
        </body>
      </body>
      <body name="rear right thigh" pos="-0.19 -0.115 -0.02">
        <joint name="rear right roll" class="roll"/>
        <joint name="rear right hip" class="hip"/>
        <geom class="motor"/>
        <geom class="thigh"/>
        <body name="rear right shin" pos="-0.12 0 -0.15">
          <joint name="rear right knee" class="knee"/>
          <geom class="shin"/>
          <geom name="rear right foot" class="foot"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position name="front left roll" joint="front left roll"/>
    <position name="front left hip" joint="front left hip"/>
    <position name="front left knee" joint="front left knee"/>
    <position name="front right roll" joint="front right roll"/>
    <position name="front right hip" joint="front right hip"/>
    <position name="front right knee" joint="front right knee"/>
    <position name="rear left roll" joint="rear left roll"/>
    <position name="rear left hip" joint="rear left hip"/>
    <position name="rear left knee" joint="rear left knee"/>
    <position name="rear right roll" joint="rear right roll"/>
    <position name="rear right hip" joint="rear right hip"/>
    <position name="rear right knee" joint="rear right knee"/>
  </actuator>
</mujoco>
